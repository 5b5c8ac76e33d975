// Questions and notices, which are in view wherever the page is scrolled to.

const NOTICE_MS = 6000;

let noticeTimer;

function notify(text, tone) {
  const notice = byId("notice");
  notice.textContent = text;
  notice.className = tone;
  notice.hidePopover(); // shown anew, it lies above any open dialog
  notice.showPopover();
  clearTimeout(noticeTimer);
  if (tone !== "bad") noticeTimer = setTimeout(() => notice.hidePopover(), NOTICE_MS);
}

// Gives the chosen one of `answers`, or "" for Cancel, and what was `picked` among any `choices`.
// The last answer is the main one, but Cancel has the focus, so that a stray Enter changes nothing.
function ask(title, text, answers, { choices = [], isDangerous = false } = {}) {
  const question = stamp("question", { title, text });
  question.choices.hidden = !choices.length;
  question.choices.append(...choices.map((choice) => new Option(choice)));
  for (const answer of answers) {
    const button = question.answers.appendChild(document.createElement("button"));
    button.textContent = button.value = answer;
  }
  question.answers.lastChild.className = isDangerous ? "primary danger" : "primary";
  const dialog = document.body.appendChild(question.root);
  dialog.ariaLabel = title;
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve({ answer: dialog.returnValue, picked: question.choices.value });
    });
  });
}
