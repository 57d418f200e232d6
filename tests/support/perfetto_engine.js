// Runs Perfetto's WebAssembly engine as its web page would, in place of a worker.
// Usage: node perfetto_engine.js FOLDER < requests > replies. Both are TraceProcessorRpcStream messages.
const fs = require("fs");
const path = require("path");
const vm = require("vm");

const folder = process.argv[2];

class XMLHttpRequest {
  open(method, address) {
    this.file = path.join(folder, path.basename(address));
  }
  send() {
    this.status = 200;
    this.response = new Uint8Array(fs.readFileSync(this.file)).buffer;
  }
}

const worker = {
  ...{ XMLHttpRequest, URL, TextDecoder, TextEncoder, Uint8Array, performance, crypto, setTimeout, clearTimeout },
  WorkerGlobalScope: class {},
  location: { href: "file:///engine_bundle.js" },
  console: new console.Console(process.stderr),
};
worker.self = worker;
vm.runInNewContext(fs.readFileSync(path.join(folder, "engine_bundle.js"), "utf8"), worker);

const port = { postMessage: (reply) => process.stdout.write(Buffer.from(reply)) };
worker.onmessage({ data: port });
setTimeout(() => port.onmessage({ data: new Uint8Array(fs.readFileSync(0)) }));
