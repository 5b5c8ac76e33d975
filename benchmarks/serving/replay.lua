-- wrk script. Its arguments are files, each a whole HTTP request; it sends them at random.
local requests = {}

function init(files)
  for index, name in ipairs(files) do
    requests[index] = assert(io.open(name, "rb")):read("*a")
  end
  math.randomseed(os.time())
end

function request()
  return requests[math.random(#requests)]
end

function done(summary, latency)
  local e = summary.errors
  print(summary.requests / summary.duration * 1e6, latency:percentile(50) / 1e3,
    latency:percentile(99) / 1e3, e.connect + e.read + e.write + e.status + e.timeout)
end
