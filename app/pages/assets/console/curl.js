// A shell command that runs a model once, on constant inputs of the right types and shapes.

const MOST_VALUES_SPELLED_OUT = 32;

function shellQuoted(text) {
  return `'${text.replaceAll("'", "'\\''")}'`;
}

function sampleValue(datatype) {
  if (datatype === "BYTES") return "text";
  if (datatype === "BOOL") return true;
  return datatype.includes("INT") ? 0 : 0.5; // zero is an index into any table
}

function valueCount(shape) {
  return shape.reduce((product, size) => product * size, 1);
}

function literalRequest(inputs) {
  const tensors = inputs.map((input) => ({
    ...input,
    data: Array(valueCount(input.shape)).fill(sampleValue(input.datatype)),
  }));
  return shellQuoted(JSON.stringify({ inputs: tensors }));
}

// An image's values would not fit on a command line, so the shell repeats them into a pipe.
function pipedRequest(inputs) {
  const print = (text) => `printf %s ${shellQuoted(text)}`;
  const commands = inputs.flatMap((input, index) => {
    const opening = JSON.stringify({ ...input, data: [] }).slice(0, -"]}".length);
    const value = shellQuoted(JSON.stringify(sampleValue(input.datatype)));
    return [
      print((index ? "]}," : '{"inputs":[') + opening),
      `yes ${value} | head -n ${valueCount(input.shape)} | paste -sd, -`,
    ];
  });
  return `{ ${[...commands, print("]}]}")].join("; ")}; }`;
}

// The key is named and not shown, so that the line can be shared.
function curlLine(url, inputs, needsKey) {
  const authorization = needsKey ? ' -H "Authorization: Bearer $IPUSERVE_API_KEY"' : "";
  const curl = `curl ${shellQuoted(url)}${authorization}`;
  return inputs.every((input) => valueCount(input.shape) <= MOST_VALUES_SPELLED_OUT)
    ? `${curl} -d ${literalRequest(inputs)}`
    : `${pipedRequest(inputs)} | ${curl} -d @-`;
}
