// Requests, and the shell commands that send the same.

const MOST_VALUES_SPELLED_OUT = 32;
const MOST_VALUES_SENT = 20e6;

function shellQuoted(text) {
  return `'${text.replaceAll("'", "'\\''")}'`;
}

// The key is named and not shown, so that the line can be shared.
function curlTo(path) {
  const authorization = ' -H "Authorization: Bearer ${IPUSERVE_API_KEY:-$IPUSERVE_ADMIN_KEY}"';
  return `curl ${shellQuoted(new URL(path, location).href)}${keys.reading ? authorization : ""}`;
}

function jsonRequest(path, fields) {
  const body = JSON.stringify(fields);
  return {
    path,
    body: () => body,
    curl: `${curlTo(path)}${fields.stream ? " -N" : ""} -d ${shellQuoted(body)}`,
  };
}

// A tensor's data is its `values`, so many `times` over. They stay text, as 64 bits would not
// survive as numbers.
function tensorRequest(path, tensors) {
  const opening = ({ name, datatype, shape }) =>
    JSON.stringify({ name, datatype, shape, data: [] }).slice(0, -2);
  const data = ({ values, times }) => Array(times).fill(values).join(",");
  function body() {
    if (sum(tensors.map(({ times }) => times)) > MOST_VALUES_SENT) {
      throw new Error("These are too many values for a page to send. Use the curl line.");
    }
    return `{"inputs":[${tensors.map((tensor) => `${opening(tensor)}${data(tensor)}]}`)}]}`;
  }
  if (tensors.every(({ times }) => times <= MOST_VALUES_SPELLED_OUT)) {
    return { path, body, curl: `${curlTo(path)} -d ${shellQuoted(body())}` };
  }
  // An image's values would not fit on a command line, so the shell repeats them into a pipe.
  const print = (text) => `printf %s ${shellQuoted(text)}`;
  const commands = tensors.flatMap((tensor, index) => [
    print((index ? "]}," : '{"inputs":[') + opening(tensor)),
    // The space keeps a negative value from being read as an option.
    ...(tensor.times
      ? [`yes ${shellQuoted(` ${tensor.values}`)} | head -n ${tensor.times} | paste -sd, -`]
      : []),
  ]);
  return {
    path,
    body,
    curl: `{ ${[...commands, print("]}]}")].join("; ")}; } | ${curlTo(path)} -d @-`,
  };
}
