// Calls to the server, with the keys that the user gave. Paths are relative, to work behind a proxy.

const keys = {
  get reading() { return sessionStorage.getItem("api") || sessionStorage.getItem("admin"); },
  get managing() { return sessionStorage.getItem("admin") || sessionStorage.getItem("api"); },
};

class ServerError extends Error {
  constructor(status, body) {
    super(status ? (errorIn(body) ?? `The server answered ${status}.`) : "The server does not answer.");
    this.wantsKey = status === 401 || status === 403;
  }
}

function errorIn(body) {
  try {
    return JSON.parse(body).error;
  } catch {
    return null; // a proxy's page
  }
}

// XMLHttpRequest, because fetch cannot report an upload's progress.
function call(method, path, { key = keys.reading, body, onProgress } = {}) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open(method, path);
    if (key) request.setRequestHeader("Authorization", `Bearer ${key}`);
    request.upload.onprogress = onProgress;
    request.onloadend = () => {
      const { status, responseText } = request;
      if (status >= 200 && status < 300) resolve(responseText);
      else reject(new ServerError(status, responseText));
    };
    request.send(body);
  });
}

async function read(path) {
  return JSON.parse(await call("GET", path));
}

function modelPath(name, version) {
  return `v2/models/${encodeURIComponent(name)}${version ? `/versions/${version}` : ""}`;
}

// An empty field is left out, so that the server's own choice stands.
function queryOf(form) {
  return new URLSearchParams([...new FormData(form)].filter(([, value]) => value !== ""));
}
