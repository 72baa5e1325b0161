// The parts of Node's `process`, `Buffer`, `fs` and `path` that small scripts use.

const start = ask("start");

/** @type {(path: string) => string} */
function normalize(path) {
  const [isAbsolute, parts] = [path.startsWith("/"), []];
  for (const part of path.split("/").filter((part) => part && part !== ".")) {
    if (part === ".." && parts.length && parts.at(-1) !== "..") parts.pop();
    else if (part !== ".." || !isAbsolute) parts.push(part);
  }
  return (isAbsolute ? "/" : "") + parts.join("/") || ".";
}

const path = {
  sep: "/",
  normalize,
  isAbsolute: (/** @type {string} */ name) => name.startsWith("/"),
  join: (/** @type {string[]} */ ...parts) => normalize(parts.filter(Boolean).join("/")),
  resolve: (/** @type {string[]} */ ...parts) => normalize(parts.reduce((base, part) => (part.startsWith("/") ? part : `${base}/${part}`), start.directory)),
  dirname: (/** @type {string} */ name) => name.replace(/\/*[^/]*\/*$/, "") || (name.startsWith("/") ? "/" : "."),
  basename(/** @type {string} */ name, suffix = "") {
    const last = name.replace(/\/+$/, "").replace(/^.*\//s, "");
    return suffix && last.endsWith(suffix) ? last.slice(0, -suffix.length) : last;
  },
  extname: (/** @type {string} */ name) => /(?<=.)\.[^.]*$/s.exec(path.basename(name))?.[0] ?? "",
  relative(/** @type {string} */ from, /** @type {string} */ to) {
    const [base, target] = [from, to].map((name) => path.resolve(name).split("/").filter(Boolean));
    const differs = base.findIndex((part, index) => part !== target[index]);
    const shared = differs < 0 ? base.length : differs;
    return [...base.slice(shared).fill(".."), ...target.slice(shared)].join("/");
  },
};

/** Its usual name. Taking an unknown one for UTF-8 would spoil the data. @type {(encoding: string) => string} */
function known(encoding) {
  const name = String(encoding).toLowerCase().replace("utf-8", "utf8").replace(/^binary$/, "latin1");
  if (["utf8", "latin1", "base64", "hex"].includes(name)) return name;
  throw Object.assign(new TypeError(`js has no encoding ${encoding}; it has utf8, latin1, base64 and hex`), { code: "ERR_UNKNOWN_ENCODING" });
}

class Bytes extends Uint8Array {
  /** @type {(data: any, encoding?: any) => any} */
  static from(data, encoding = "utf8") {
    if (typeof data !== "string") return new Bytes(data);
    const latin1 = (/** @type {string} */ text) => text.split("").map((unit) => unit.charCodeAt(0));
    const decoded = { latin1, base64: /** @type {any} */ (Uint8Array).fromBase64, hex: /** @type {any} */ (Uint8Array).fromHex }[known(encoding)];
    return new Bytes(decoded ? decoded(data) : bufferOf(data));
  }

  static byteLength = (/** @type {unknown} */ data) => bufferOf(data).byteLength;
  static concat = (/** @type {Uint8Array[]} */ parts) => new Bytes(parts.flatMap((part) => [...part]));
  static isBuffer = (/** @type {unknown} */ value) => value instanceof Bytes;

  toString(encoding = "utf8") {
    const latin1 = () => Array.from(this, (byte) => String.fromCharCode(byte)).join("");
    const encoded = { latin1, base64: /** @type {any} */ (this).toBase64, hex: /** @type {any} */ (this).toHex }[known(encoding)];
    return encoded ? encoded.call(this) : ask("decode", [], this);
  }
}

/** An empty name stays empty, and so names nothing. @type {(name: unknown) => string} */
const placed = (name) => (name === "" || String(name).startsWith("/") ? String(name) : `${start.directory}/${name}`);

/** @type {(service: string, name: unknown, detail?: unknown, data?: unknown) => any} */
const onFile = (service, name, detail = null, data = NOTHING) => ask(service, [placed(name), detail], data);

/** @type {(name: unknown, data: unknown, options: any, usualFlag: string) => void} */
function store(name, data, options, usualFlag) {
  const [flag, encoding] = [options?.flag ?? usualFlag, typeof options === "string" ? options : options?.encoding];
  if (typeof data !== "string" && !ArrayBuffer.isView(data)) {
    throw Object.assign(new TypeError("the data to write must be a string or a Buffer"), { code: "ERR_INVALID_ARG_TYPE" });
  }
  const bytes = typeof data === "string" && encoding ? Bytes.from(data, encoding) : data;
  if (typeof name === "number") return void ask("output", [name], bytes);
  if (!/^[wa]x?\+?$/.test(flag)) throw new TypeError(`the flag ${flag} is not supported`);
  const takesMode = options?.mode !== undefined && !fs.existsSync(name);
  if (flag.includes("x")) onFile("create", name);
  onFile(flag.startsWith("a") ? "append" : "write", name, null, bytes);
  // Less the usual umask.
  if (takesMode) calls.chmod(name, (typeof options.mode === "string" ? parseInt(options.mode, 8) : options.mode) & ~0o022);
}

const described = (/** @type {{kind: string, mtimeMs: number}} */ about) => ({
  ...about,
  mtime: new Date(about.mtimeMs),
  isFile: () => about.kind === "file",
  isDirectory: () => about.kind === "directory",
  isSymbolicLink: () => about.kind === "link",
});

/** @type {Record<string, (...values: any[]) => any>} */
const calls = {
  readFile(name, options) {
    const bytes = new Bytes((name === 0 || name === "/dev/stdin" ? ask("input") : onFile("read", name)).buffer);
    const encoding = typeof options === "string" ? options : options?.encoding;
    return encoding ? bytes.toString(encoding) : bytes;
  },
  writeFile: (name, data, options) => store(name, data, options, "w"),
  appendFile: (name, data, options) => store(name, data, options, "a"),
  readdir(name, options) {
    const entries = onFile("scandir", name).flatMap(([entry, about]) => {
      const inner = options?.recursive && about.kind === "directory" ? calls.readdir(path.join(name, entry), options) : [];
      if (options?.withFileTypes) return [{ name: entry, parentPath: name, ...described(about) }, ...inner];
      return [entry, ...inner.map((/** @type {string} */ below) => `${entry}/${below}`)];
    });
    return entries;
  },
  stat: (name) => described(onFile("stat", name)),
  lstat: (name) => described(onFile("lstat", name)),
  access: (name) => void onFile("stat", name),
  mkdir: (name, options) => {
    const mode = typeof options === "object" ? options?.mode : options;
    const takesMode = mode !== undefined && !fs.existsSync(name);
    onFile("mkdir", name, Boolean(options?.recursive));
    if (takesMode) calls.chmod(name, (typeof mode === "string" ? parseInt(mode, 8) : mode) & ~0o022);
  },
  rmdir: (name) => void onFile("rmdir", name),
  unlink: (name) => void onFile("rm", name),
  rm(name, options) {
    try {
      onFile("rm", name, Boolean(options?.recursive));
    } catch (error) {
      if (!options?.force || error.code !== "ENOENT") throw error;
    }
  },
  rename: (from, to) => void onFile("rename", from, placed(to)),
  copyFile(from, to, mode) {
    if (mode & fs.constants.COPYFILE_EXCL && onFile("stat", from)) onFile("create", to);
    onFile("copyfile", from, placed(to));
  },
  symlink: (target, name) => void onFile("symlink", name, target),
  readlink: (name) => onFile("readlink", name),
  realpath: (name) => onFile("realpath", name),
  chmod: (name, mode) => void onFile("chmod", name, typeof mode === "string" ? parseInt(mode, 8) : mode),
};

/** @type {Record<string, any>} */
const fs = {
  promises: {},
  constants: { F_OK: 0, R_OK: 4, W_OK: 2, X_OK: 1, COPYFILE_EXCL: 1 },
  existsSync(/** @type {string} */ name) {
    try {
      return Boolean(onFile("stat", name));
    } catch {
      return false;
    }
  },
};
for (const [name, call] of Object.entries(calls)) {
  fs[`${name}Sync`] = call;
  fs.promises[name] = async (/** @type {unknown[]} */ ...values) => call(...values);
  fs[name] = (/** @type {any[]} */ ...values) => {
    const callback = values.pop();
    fs.promises[name](...values).then((/** @type {unknown} */ value) => callback(null, value), callback);
  };
}

const stream = (/** @type {number} */ fd) => ({ fd, isTTY: false, write: (/** @type {unknown} */ data) => ask("output", [fd], data) ?? true });

const process = {
  argv: start.argv,
  env: Object.fromEntries(start.variables.map((/** @type {string} */ entry) => entry.split(/=(.*)/s))),
  platform: "wasi",
  exitCode: 0,
  stdin: { fd: 0 },
  stdout: stream(1),
  stderr: stream(2),
  cwd: () => start.directory,
  chdir: (/** @type {string} */ name) => void (start.directory = onFile("realpath", `${name}/.`)),
  exit: (/** @type {number | undefined} */ code = undefined) => ask("exit", [Number(code ?? process.exitCode) || 0]),
  nextTick: (/** @type {Function} */ callback, /** @type {unknown[]} */ ...values) => void Promise.resolve().then(() => callback(...values)),
};

const BUILT_IN = new Map(Object.entries({ fs, "fs/promises": fs.promises, path, process, buffer: { Buffer: Bytes }, util: { format, inspect: (/** @type {unknown} */ value) => inspect(value) } }));

Object.assign(globalThis, { process, Buffer: Bytes });
