// The globals that scripts expect of any runtime. This file, node.js and main.js are the body of one function.

const NOTHING = new ArrayBuffer(0);
const CODES = { 1: "EPERM", 2: "ENOENT", 13: "EACCES", 17: "EEXIST", 18: "EXDEV", 20: "ENOTDIR", 21: "EISDIR", 22: "EINVAL", 28: "ENOSPC", 30: "EROFS", 39: "ENOTEMPTY", 40: "ELOOP" };

/** @type {(data: any) => ArrayBuffer} */
function bufferOf(data) {
  if (data instanceof ArrayBuffer) return data;
  if (ArrayBuffer.isView(data)) return /** @type {ArrayBuffer} */ (data.buffer.slice(data.byteOffset, data.byteOffset + data.byteLength));
  return ask("encode", [String(data).toWellFormed()]).buffer;
}

/** @type {(service: string, details?: unknown[], data?: unknown) => any} */
function ask(service, details = [], data = NOTHING) {
  const answer = host(service, JSON.stringify(details), bufferOf(data));
  const value = typeof answer === "string" ? JSON.parse(answer) : answer;
  if (value?.errno) {
    const code = CODES[value.errno] ?? "EIO";
    throw Object.assign(new Error(`${code}: ${value.error}, ${service} '${details[0]}'`), { code, path: details[0] });
  }
  if (value?.error) throw new TypeError(value.error);
  return value;
}

/** @type {(value: any, depth?: number) => string} */
function inspect(value, depth = 0) {
  if (typeof value === "string") return `'${JSON.stringify(value).slice(1, -1)}'`;
  if (typeof value === "bigint") return `${value}n`;
  if (typeof value === "function") return `[Function: ${value.name || "(anonymous)"}]`;
  if (value instanceof Error) return [value, ...String(value.stack ?? "").split("\n").filter((line) => line && !/\((gabion:|native)/.test(line))].join("\n");
  if (value instanceof Date) return value.toJSON() ?? "Invalid Date";
  if (value === null || typeof value !== "object" || value instanceof RegExp) return String(value);
  const isList = Array.isArray(value) || ArrayBuffer.isView(value);
  if (depth > 4) return isList ? "[Array]" : "[Object]";
  const inner = (/** @type {unknown} */ item) => inspect(item, depth + 1);
  const joined = (/** @type {string[]} */ items) => (items.length ? ` ${items.join(", ")} ` : "");
  if (isList) return `[${joined(Array.from(/** @type {any} */ (value), inner))}]`;
  if (value instanceof Set) return `Set(${value.size}) {${joined([...value].map(inner))}}`;
  if (value instanceof Map) return `Map(${value.size}) {${joined([...value].map((pair) => pair.map(inner).join(" => ")))}}`;
  return `{${joined(Object.entries(value).map(([key, item]) => `${/^[a-z_$][\w$]*$/i.test(key) ? key : inner(key)}: ${inner(item)}`))}}`;
}

/** @type {(...values: any[]) => string} */
function format(...values) {
  const plain = (/** @type {unknown} */ value) => (typeof value === "string" ? value : inspect(value));
  if (typeof values[0] !== "string" || values.length < 2) return values.map(plain).join(" ");
  const convert = { s: plain, d: Number, f: parseFloat, i: parseInt, j: JSON.stringify, o: inspect, O: inspect };
  const start = values.shift().replace(/%([sdfijoO%])/g, (whole, letter) => (letter === "%" ? "%" : values.length ? convert[letter](values.shift()) : whole));
  return [start, ...values.map(plain)].join(" ");
}

const printer = (/** @type {number} */ fd) => (/** @type {unknown[]} */ ...values) => void ask("output", [fd], `${format(...values)}\n`);

/** @type {Map<number, {due: number, run: () => void, every?: number}>} */
const timers = new Map();
let timersMade = 0;

const scheduler = (/** @type {boolean} */ repeats) => (/** @type {Function} */ callback, delay = 0, /** @type {unknown[]} */ ...values) => {
  timers.set(++timersMade, { due: Date.now() + (Number(delay) || 0), run: () => callback(...values), every: repeats ? Number(delay) || 1 : undefined });
  return timersMade;
};

/** @type {(url: unknown, options?: {method?: string, headers?: any, body?: unknown, redirect?: string}, redirections?: number) => Promise<object>} */
async function fetchWhole(url, options = {}, redirections = 20) {
  const { method = "GET", headers = {}, body = NOTHING, redirect = "follow" } = options;
  const sent = (headers[Symbol.iterator] ? [...headers] : Object.entries(headers)).map((pair) => pair.map(String));
  const reply = ask("fetch", [method.toUpperCase(), String(url), sent], body ?? NOTHING);
  const [head, content] = [reply.subarray(0, reply.indexOf(10)), reply.slice(reply.indexOf(10) + 1)];
  const [status, pairs] = JSON.parse(ask("decode", [], head));
  const received = new Map(pairs);
  const get = (/** @type {string} */ name) => Map.prototype.get.call(received, name.toLowerCase()) ?? null;
  if (redirect === "follow" && [301, 302, 303, 307, 308].includes(status) && get("location")) {
    if (redirections === 0) throw new TypeError("too many redirections");
    const origin = String(url).split("/", 3).join("/");
    const next = /^https?:/.test(get("location")) ? get("location") : get("location").startsWith("/") ? origin + get("location") : String(url).replace(/[^/]*$/, get("location"));
    const kept = next.startsWith(`${origin}/`) ? sent : sent.filter(([name]) => !/^(authorization|cookie)$/i.test(name));
    return fetchWhole(next, status >= 307 ? { ...options, headers: kept } : { headers: kept }, redirections - 1);
  }
  const text = async () => ask("decode", [], content);
  const bodies = { text, json: async () => JSON.parse(await text()), bytes: async () => content, arrayBuffer: async () => content.buffer };
  return { url: String(url), status, ok: status >= 200 && status < 300, headers: Object.assign(received, { get }), ...bodies };
}

const cancel = (/** @type {number} */ timer) => void timers.delete(timer);

Object.assign(globalThis, {
  console: { log: printer(1), info: printer(1), debug: printer(1), warn: printer(2), error: printer(2) },
  print: printer(1),
  fetch: (/** @type {unknown} */ url, /** @type {object} */ options) => fetchWhole(url, options),
  setTimeout: scheduler(false),
  setInterval: scheduler(true),
  setImmediate: (/** @type {Function} */ callback, /** @type {unknown[]} */ ...values) => scheduler(false)(callback, 0, ...values),
  clearTimeout: cancel,
  clearInterval: cancel,
  TextEncoder: class {
    encode = (text = "") => new Uint8Array(bufferOf(String(text)));
  },
  TextDecoder: class {
    decode = (bytes = NOTHING) => ask("decode", [], bytes);
  },
});
