//! Drives QuickJS, which is a library with no program around it. The prelude (`web.js`, `node.js` and
//! `main.js`) is that program. It is given one function of the host's, `host(name, json, bytes)`.

mod services;

use wasmtime::{
    AsContextMut, Caller, Extern, Func, Linker, Memory, Result, Store, StoreContextMut, Val, bail, format_err,
};

use crate::wasi::Instance;
use services::Answer;

const PRELUDE: [&str; 3] = [include_str!("web.js"), include_str!("node.js"), include_str!("main.js")];
/// The size of the engine's own stack, which is in its memory. Past this, it throws a `RangeError`.
const STACK_SIZE: u32 = 500 * 1024;

/// Access to QuickJS's exports, from inside or outside a call to the host. A JavaScript value is passed as
/// its address in the engine's memory.
trait QuickJs: AsContextMut<Data = Instance> {
    fn export(&mut self, name: &str) -> Option<Extern>;

    /// Calls an export, and returns its result, or 0 if it has none.
    fn call(&mut self, name: &str, arguments: &[u32]) -> Result<u32> {
        let function: Func = self
            .export(name)
            .and_then(Extern::into_func)
            .ok_or_else(|| format_err!("QuickJS has no {name}"))?;
        let arguments: Vec<Val> = arguments.iter().map(|argument| Val::I32(*argument as i32)).collect();
        let mut results = vec![Val::I32(0); function.ty(self.as_context()).results().len()];
        function.call(self.as_context_mut(), &arguments, &mut results)?;
        Ok(results.first().and_then(Val::i32).unwrap_or(0) as u32)
    }

    fn memory(&mut self) -> Result<Memory> {
        self.export("memory")
            .and_then(Extern::into_memory)
            .ok_or_else(|| format_err!("QuickJS has no memory"))
    }

    fn read(&mut self, at: u32, length: u32) -> Result<Vec<u8>> {
        let bytes = self.memory()?.data(self.as_context()).get(at as usize..at as usize + length as usize);
        bytes.map(<[u8]>::to_vec).ok_or_else(|| format_err!("QuickJS gave an address outside its memory"))
    }

    fn number_at(&mut self, at: u32) -> Result<u32> {
        Ok(u32::from_le_bytes(self.read(at, 4)?[..].try_into()?))
    }

    /// Copies `bytes` and a NUL into new memory of the engine's, and returns the address. The caller frees
    /// it.
    fn copy_in(&mut self, bytes: &[u8]) -> Result<u32> {
        let at = self.call("wasm_malloc", &[u32::try_from(bytes.len() + 1)?])?;
        if at == 0 {
            bail!("QuickJS is out of memory");
        }
        self.memory()?.write(self.as_context_mut(), at as usize, bytes)?;
        self.memory()?.write(self.as_context_mut(), at as usize + bytes.len(), &[0])?;
        Ok(at)
    }

    /// Calls a function that takes bytes and their length, and then `rest`.
    fn call_with(&mut self, name: &str, bytes: &[u8], rest: &[u32]) -> Result<u32> {
        let at = self.copy_in(bytes)?;
        let result = self.call(name, &[&[at, bytes.len() as u32], rest].concat())?;
        self.call("wasm_free", &[at])?;
        Ok(result)
    }

    /// Returns the address and the bytes of a string or a buffer. The export `getter` returns the address,
    /// and writes the length.
    fn contents(&mut self, getter: &str, value: u32) -> Result<(u32, Vec<u8>)> {
        let length_at = self.copy_in(&[0; 4])?;
        let at = self.call(getter, &[value, length_at])?;
        let length = self.number_at(length_at)?;
        self.call("wasm_free", &[length_at])?;
        Ok((at, self.read(at, length)?))
    }

    fn text(&mut self, value: u32) -> Result<String> {
        let (at, bytes) = self.contents("qjs_get_string_len", value)?;
        self.call("qjs_free_cstring", &[at])?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn evaluate(&mut self, source: &[u8], name: &str, is_module: bool) -> Result<u32> {
        let name = self.copy_in(name.as_bytes())?;
        let value = self.call_with("qjs_eval", source, &[name, is_module.into()])?;
        self.call("wasm_free", &[name])?;
        Ok(value)
    }

    /// Returns `value`, or `None` if it stands for an exception.
    fn unless_thrown(&mut self, value: u32) -> Result<Option<u32>> {
        let is_exception = self.call("qjs_is_exception", &[value])? != 0;
        Ok(if is_exception { None } else { Some(value) })
    }

    /// Calls a function of the prelude's, and frees the arguments. Returns `None` if the function throws.
    fn call_prelude(&mut self, name: &str, arguments: &[u32]) -> Result<Option<u32>> {
        let function =
            self.evaluate(format!("globalThis[Symbol.for('gabion')].{name}").as_bytes(), "gabion", false)?;
        let list =
            self.copy_in(&arguments.iter().flat_map(|argument| argument.to_le_bytes()).collect::<Vec<_>>())?;
        let result = self.call("qjs_call", &[function, function, arguments.len() as u32, list])?;
        self.call("wasm_free", &[list])?;
        for value in arguments.iter().chain([&function]) {
            self.call("qjs_free_value", &[*value])?;
        }
        self.unless_thrown(result)
    }

    /// Calls a function of the prelude's with C strings. Returns the address and the length of a new C string
    /// with the result, or zeros if the function throws.
    fn call_prelude_for_text(&mut self, name: &str, texts: &[u32]) -> Result<(u32, u32)> {
        let mut arguments = Vec::new();
        for at in texts {
            let rest = self.memory()?.data(self.as_context()).get(*at as usize..).unwrap_or_default();
            let length = rest.iter().position(|byte| *byte == 0).unwrap_or(0);
            arguments.push(self.call("qjs_new_string", &[*at, length as u32])?);
        }
        let Some(value) = self.call_prelude(name, &arguments)? else { return Ok((0, 0)) };
        let text = self.text(value)?;
        self.call("qjs_free_value", &[value])?;
        Ok((self.copy_in(text.as_bytes())?, text.len() as u32))
    }
}

impl QuickJs for Caller<'_, Instance> {
    fn export(&mut self, name: &str) -> Option<Extern> {
        self.get_export(name)
    }
}

/// QuickJS as the host sees it outside any call of the engine's.
struct QuickJsInstance<'a> {
    store: &'a mut Store<Instance>,
    instance: wasmtime::Instance,
}

impl wasmtime::AsContext for QuickJsInstance<'_> {
    type Data = Instance;

    fn as_context(&self) -> wasmtime::StoreContext<'_, Instance> {
        self.store.as_context()
    }
}

impl AsContextMut for QuickJsInstance<'_> {
    fn as_context_mut(&mut self) -> StoreContextMut<'_, Instance> {
        self.store.as_context_mut()
    }
}

impl QuickJs for QuickJsInstance<'_> {
    fn export(&mut self, name: &str) -> Option<Extern> {
        self.instance.get_export(&mut *self.store, name)
    }
}

/// Serves a call of `host(name, json, bytes)`. Returns the result's value, or 0 if an exception has been
/// thrown.
fn host_call(
    mut engine: Caller<'_, Instance>,
    _name: u32,
    _length: u32,
    _this: u32,
    count: u32,
    list: u32,
) -> Result<u32> {
    let arguments = (0..count.min(3))
        .map(|index| engine.number_at(list.wrapping_add(4 * index)))
        .collect::<Result<Vec<_>>>()?;
    let [name, details, bytes] = arguments[..] else { bail!("the host's function takes three arguments") };
    let name = engine.text(name)?;
    let details = serde_json::from_str(&engine.text(details)?).unwrap_or_default();
    let bytes = engine.contents("qjs_get_array_buffer", bytes)?.1;
    let value = match services::serve(engine.data(), &name, &details, bytes)? {
        Answer::Json(value) => engine.call_with("qjs_new_string", value.to_string().as_bytes(), &[])?,
        Answer::Bytes(bytes) => engine.call_with("qjs_new_uint8_array", &bytes, &[])?,
        Answer::Evaluate { source, name, is_module } => engine.evaluate(&source, &name, is_module)?,
        Answer::RunJobs => {
            while engine.call("qjs_is_job_pending", &[])? != 0 {
                if (engine.call("qjs_execute_pending_job", &[])? as i32) < 0 {
                    return Ok(0);
                }
            }
            engine.call("qjs_get_undefined", &[])?
        }
    };
    Ok(engine.unless_thrown(value)?.unwrap_or(0))
}

/// Tells the prelude that a promise has been rejected with no handler, or has since been given one.
fn host_promise_rejection(
    mut engine: Caller<'_, Instance>,
    promise: u32,
    reason: u32,
    is_handled: u32,
) -> Result<()> {
    let name = if is_handled == 0 { "rejected" } else { "handled" };
    if let Some(result) = engine.call_prelude(name, &[promise, reason])? {
        engine.call("qjs_free_value", &[result])?;
    }
    Ok(())
}

/// Returns the full name of the module that `importer` calls `name`.
fn host_module_normalize(mut engine: Caller<'_, Instance>, importer: u32, name: u32) -> Result<u32> {
    let (at, _) = engine.call_prelude_for_text("resolve", &[importer, name])?;
    Ok(at)
}

/// Returns the source of a module, and writes its length at `length_at`.
fn host_module_load(mut engine: Caller<'_, Instance>, name: u32, length_at: u32) -> Result<u32> {
    let (at, length) = engine.call_prelude_for_text("load", &[name])?;
    engine.memory()?.write(&mut engine, length_at as usize, &length.to_le_bytes())?;
    Ok(at)
}

pub fn add_imports(linker: &mut Linker<Instance>) -> Result<()> {
    linker.func_wrap("env", "host_call", host_call)?;
    linker.func_wrap("env", "host_interrupt", || 0_u32)?;
    linker.func_wrap("env", "host_get_timezone_offset", |_: u32, _: u32| 0_u32)?;
    linker.func_wrap("env", "host_promise_rejection", host_promise_rejection)?;
    linker.func_wrap("env", "host_module_normalize", host_module_normalize)?;
    linker.func_wrap("env", "host_module_load", host_module_load)?;
    Ok(())
}

/// Starts QuickJS and runs the prelude, which runs the command's script.
pub fn run(store: &mut Store<Instance>, instance: wasmtime::Instance) -> Result<u8> {
    let mut engine = QuickJsInstance { store, instance };
    engine.call("_initialize", &[])?;
    engine.call("qjs_init", &[])?;
    engine.call("qjs_set_max_stack_size", &[STACK_SIZE])?;
    engine.call("qjs_set_module_loader", &[1])?;
    engine.call("qjs_set_promise_rejection_handler", &[1])?;
    let program =
        engine.evaluate(format!("(host) => {{{}}}", PRELUDE.concat()).as_bytes(), "gabion", false)?;
    let host = engine.call_with("qjs_new_host_function", b"host", &[3])?;
    let list = engine.copy_in(&host.to_le_bytes())?;
    engine.call("qjs_call", &[program, program, 1, list])?;
    // The prelude ends by calling `exit`, whatever the script does, so it returns only if it has thrown.
    let thrown = engine.call("qjs_get_exception", &[])?;
    bail!("{}", engine.text(thrown)?)
}
