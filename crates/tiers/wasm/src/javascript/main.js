// The command line, both kinds of module, and the event loop.

const USAGE = "usage: js FILE [ARG...], js -e SCRIPT [ARG...], or a script on standard input";

/** @type {(source: string, name: string, isModule: boolean) => any} */
const evaluate = (source, name, isModule) => host("evaluate", JSON.stringify([name, isModule]), bufferOf(source));

const sourceOf = (/** @type {string} */ name) => fs.readFileSync(name, "utf8").replace(/^#!/, "//");

/** @type {(source: string, name: string) => boolean} */
const isModule = (source, name) => name.endsWith(".mjs") || (!name.endsWith(".cjs") && /^\s*(import\s*[\w{*"']|export[\s{])|\bimport\.meta\b/m.test(source));

/** @type {(importer: string, name: string) => string} */
function resolve(importer, name) {
  if (BUILT_IN.has(name.replace(/^node:/, ""))) return name.replace(/^node:/, "");
  const stem = /^\.{0,2}\//.test(name) && path.resolve(path.dirname(importer), name);
  const found = stem && ["", ".js", ".json", "/index.js"].map((end) => stem + end).find((file) => fs.existsSync(file) && fs.statSync(file).isFile());
  if (found) return found;
  throw new Error(`cannot find module '${name}'; js has files by their paths, and ${[...BUILT_IN.keys()].join(", ")}`);
}

/** @type {Map<string, {exports: unknown}>} */
const required = new Map();

const requirer = (/** @type {string} */ importer) => Object.assign((/** @type {string} */ name) => exportsOf(resolve(importer, name)), { main: required.values().next().value });

/** @type {(name: string, source: string) => () => unknown} */
function compile(name, source) {
  const body = evaluate(`(function (module, exports, require, __filename, __dirname) {${source}\n})`, name, false);
  return () => {
    const module = { exports: {} };
    required.set(name, module);
    body.call(module.exports, module, module.exports, requirer(name), name, path.dirname(name));
    return module.exports;
  };
}

/** @type {(name: string) => any} */
function exportsOf(name) {
  if (BUILT_IN.has(name) || required.has(name)) return BUILT_IN.get(name) ?? required.get(name).exports;
  return name.endsWith(".json") ? JSON.parse(sourceOf(name)) : compile(name, sourceOf(name))();
}

/** The source that `import` gets. What is no such module is wrapped as one. @type {(name: string) => string} */
function load(name) {
  if (!BUILT_IN.has(name) && isModule(sourceOf(name), name)) return sourceOf(name);
  const names = Object.keys(exportsOf(name) ?? {}).filter((key) => key !== "default");
  const each = names.map((key, index) => `const _${index} = all[${JSON.stringify(key)}]; export { _${index} as ${JSON.stringify(key)} };`);
  return `const all = globalThis[Symbol.for("gabion")].exportsOf(${JSON.stringify(name)}); export default all; ${each.join(" ")}`;
}

/** @type {Map<Promise<unknown>, unknown>} */
const rejections = new Map();

globalThis[Symbol.for("gabion")] = { resolve, load, exportsOf, rejected: rejections.set.bind(rejections), handled: rejections.delete.bind(rejections) };

/** Takes the script out of the arguments. @type {() => [string, string]} */
function script() {
  const [first, second] = process.argv.slice(1);
  if (["-e", "--eval"].includes(first) && second !== undefined) return [path.resolve("[eval]"), process.argv.splice(1, 2)[1]];
  if (first === undefined || first === "-") return [path.resolve("[stdin]"), sourceOf("/dev/stdin")];
  if (first.startsWith("-")) {
    const isHelp = ["-h", "--help"].includes(first);
    printer(isHelp ? 1 : 2)(USAGE);
    process.exit(isHelp ? 0 : 2);
  }
  process.argv[1] = path.resolve(first);
  return [process.argv[1], sourceOf(first)];
}

/** @type {(name: string, source: string) => unknown} */
function begin(name, source) {
  Object.assign(globalThis, { require: requirer(name), scriptArgs: process.argv.slice(1) });
  let run = () => evaluate(source, name, true);
  try {
    if (!isModule(source, name)) run = compile(name, source);
  } catch (error) {
    // Only a module may wait at its top level.
    if (!/\bawait\b/.test(source)) throw error;
  }
  return run();
}

try {
  // A module's evaluation is a promise, which is settled once each top-level `await` is.
  let isWaiting = true;
  const [name, source] = script();
  const result = begin(name, source);
  Promise.resolve(required.has(name) ? undefined : result).then(() => (isWaiting = false));
  for (;;) {
    ask("run-jobs");
    for (const reason of rejections.values()) throw reason;
    if (timers.size === 0 && isWaiting) {
      printer(2)("js: a top-level await can never be settled");
      process.exit(13);
    }
    if (timers.size === 0) process.exit();
    const [id, timer] = [...timers].reduce((soonest, other) => (other[1].due < soonest[1].due ? other : soonest));
    if (timer.due > Date.now()) ask("sleep", [Math.max(0, Math.ceil(timer.due - Date.now()))]);
    if (timer.every) timer.due = Date.now() + timer.every;
    else timers.delete(id);
    timer.run();
  }
} catch (error) {
  printer(2)(error instanceof Error ? error : `Uncaught ${inspect(error)}`);
  process.exit(1);
}
