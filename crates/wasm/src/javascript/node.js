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

class Bytes extends Uint8Array {
  /** @type {(data: any, encoding?: any) => any} */
  static from(data, encoding = "utf8") {
    if (typeof data !== "string") return new Bytes(data);
    const decoded = { base64: /** @type {any} */ (Uint8Array).fromBase64, hex: /** @type {any} */ (Uint8Array).fromHex }[encoding];
    return new Bytes(decoded ? decoded(data) : bufferOf(data));
  }

  static byteLength = (/** @type {unknown} */ data) => bufferOf(data).byteLength;
  static concat = (/** @type {Uint8Array[]} */ parts) => new Bytes(parts.flatMap((part) => [...part]));
  static isBuffer = (/** @type {unknown} */ value) => value instanceof Bytes;

  toString(encoding = "utf8") {
    const encoded = { base64: /** @type {any} */ (this).toBase64, hex: /** @type {any} */ (this).toHex }[encoding];
    return encoded ? encoded.call(this) : ask("decode", [], this);
  }
}

/** @type {(service: string, name: unknown, detail?: unknown, data?: unknown) => any} */
const onFile = (service, name, detail = null, data = NOTHING) => ask(service, [String(name).startsWith("/") ? String(name) : `${start.directory}/${name}`, detail], data);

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
  writeFile: (name, data, options) => void (typeof name === "number" ? ask("output", [name], data) : onFile(options?.flag === "a" ? "append" : "write", name, null, data)),
  appendFile: (name, data) => void onFile("append", name, null, data),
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
  mkdir: (name, options) => void onFile("mkdir", name, Boolean(options?.recursive)),
  rmdir: (name) => void onFile("rmdir", name),
  unlink: (name) => void onFile("rm", name),
  rm(name, options) {
    try {
      onFile("rm", name, Boolean(options?.recursive));
    } catch (error) {
      if (!options?.force || error.code !== "ENOENT") throw error;
    }
  },
  rename: (from, to) => void onFile("rename", from, path.resolve(to)),
  copyFile: (from, to) => void onFile("copyfile", from, path.resolve(to)),
  symlink: (target, name) => void onFile("symlink", name, target),
  readlink: (name) => onFile("readlink", name),
  realpath: (name) => onFile("realpath", name),
  chmod: (name, mode) => void onFile("chmod", name, typeof mode === "string" ? parseInt(mode, 8) : mode),
};

/** @type {Record<string, any>} */
const fs = {
  promises: {},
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
