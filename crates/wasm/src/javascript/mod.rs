//! Drives QuickJS, which is a library with no program around it. `prelude.js` is that program, and has one function of
//! the host's: `host(name, json, bytes)`.

mod services;

use wasmtime::{
    AsContextMut, Caller, Extern, Func, Linker, Memory, Result, Store, StoreContextMut, Val, bail, format_err,
};

use crate::modules::Instance;
use services::Answer;

const PRELUDE: [&str; 3] = [include_str!("web.js"), include_str!("node.js"), include_str!("main.js")];
/// Of the engine's own stack, in its memory. It throws a `RangeError` past this.
const STACK: u32 = 500 * 1024;

/// A value is the address of one in the engine's memory.
trait Engine: AsContextMut<Data = Instance> {
    fn export(&mut self, name: &str) -> Option<Extern>;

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

    /// With a NUL after it. The caller frees it.
    fn place(&mut self, bytes: &[u8]) -> Result<u32> {
        let at = self.call("wasm_malloc", &[u32::try_from(bytes.len() + 1)?])?;
        if at == 0 {
            bail!("QuickJS is out of memory");
        }
        self.memory()?.write(self.as_context_mut(), at as usize, bytes)?;
        self.memory()?.write(self.as_context_mut(), at as usize + bytes.len(), &[0]).map(|()| Ok(at))?
    }

    /// Calls a function that takes bytes and their length, and then `rest`.
    fn call_with(&mut self, name: &str, bytes: &[u8], rest: &[u32]) -> Result<u32> {
        let at = self.place(bytes)?;
        let result = self.call(name, &[&[at, bytes.len() as u32], rest].concat())?;
        self.call("wasm_free", &[at]).map(|_| result)
    }

    /// `getter` returns an address, and writes a length.
    fn contents(&mut self, getter: &str, value: u32) -> Result<(u32, Vec<u8>)> {
        let length_at = self.place(&[0; 4])?;
        let (at, length) = (self.call(getter, &[value, length_at])?, self.number_at(length_at)?);
        self.call("wasm_free", &[length_at])?;
        Ok((at, self.read(at, length)?))
    }

    fn text(&mut self, value: u32) -> Result<String> {
        let (at, bytes) = self.contents("qjs_get_string_len", value)?;
        self.call("qjs_free_cstring", &[at]).map(|_| String::from_utf8_lossy(&bytes).into_owned())
    }

    fn evaluate(&mut self, source: &[u8], name: &str, is_module: bool) -> Result<u32> {
        let name = self.place(name.as_bytes())?;
        let value = self.call_with("qjs_eval", source, &[name, is_module.into()])?;
        self.call("wasm_free", &[name]).map(|_| value)
    }

    /// `None` if it has thrown.
    fn unless_thrown(&mut self, value: u32) -> Result<Option<u32>> {
        Ok((self.call("qjs_is_exception", &[value])? == 0).then_some(value))
    }

    /// Calls one of the prelude's, and frees the arguments.
    fn ask_prelude(&mut self, name: &str, arguments: &[u32]) -> Result<Option<u32>> {
        let function =
            self.evaluate(format!("globalThis[Symbol.for('gabion')].{name}").as_bytes(), "gabion", false)?;
        let list =
            self.place(&arguments.iter().flat_map(|argument| argument.to_le_bytes()).collect::<Vec<_>>())?;
        let result = self.call("qjs_call", &[function, function, arguments.len() as u32, list])?;
        self.call("wasm_free", &[list])?;
        arguments
            .iter()
            .chain([&function])
            .try_for_each(|value| self.call("qjs_free_value", &[*value]).map(drop))?;
        self.unless_thrown(result)
    }

    /// The same, from C strings to a new one and its length. 0 if it has thrown.
    fn ask_for_text(&mut self, name: &str, texts: &[u32]) -> Result<(u32, u32)> {
        let mut arguments = Vec::new();
        for at in texts {
            let rest = self.memory()?.data(self.as_context()).get(*at as usize..).unwrap_or_default();
            let length = rest.iter().position(|byte| *byte == 0).unwrap_or(0);
            arguments.push(self.call("qjs_new_string", &[*at, length as u32])?);
        }
        let Some(value) = self.ask_prelude(name, &arguments)? else { return Ok((0, 0)) };
        let text = self.text(value)?;
        self.call("qjs_free_value", &[value])?;
        Ok((self.place(text.as_bytes())?, text.len() as u32))
    }
}

impl Engine for Caller<'_, Instance> {
    fn export(&mut self, name: &str) -> Option<Extern> {
        self.get_export(name)
    }
}

struct Outside<'a>(&'a mut Store<Instance>, wasmtime::Instance);

impl wasmtime::AsContext for Outside<'_> {
    type Data = Instance;

    fn as_context(&self) -> wasmtime::StoreContext<'_, Instance> {
        self.0.as_context()
    }
}

impl AsContextMut for Outside<'_> {
    fn as_context_mut(&mut self) -> StoreContextMut<'_, Instance> {
        self.0.as_context_mut()
    }
}

impl Engine for Outside<'_> {
    fn export(&mut self, name: &str) -> Option<Extern> {
        self.1.get_export(&mut *self.0, name)
    }
}

/// Returns the value, or 0 if one has been thrown.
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
    let (name, details) =
        (engine.text(name)?, serde_json::from_str(&engine.text(details)?).unwrap_or_default());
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

pub fn add_imports(linker: &mut Linker<Instance>) -> Result<()> {
    type In<'a> = Caller<'a, Instance>;
    linker.func_wrap("env", "host_call", host_call)?;
    linker.func_wrap("env", "host_interrupt", || 0_u32)?;
    linker.func_wrap("env", "host_get_timezone_offset", |_: u32, _: u32| 0_u32)?;
    linker.func_wrap(
        "env",
        "host_promise_rejection",
        |mut engine: In<'_>, promise: u32, reason: u32, is_handled: u32| {
            let name = if is_handled == 0 { "rejected" } else { "handled" };
            engine
                .ask_prelude(name, &[promise, reason])?
                .map_or(Ok(0), |nothing| engine.call("qjs_free_value", &[nothing]))
                .map(drop)
        },
    )?;
    linker.func_wrap("env", "host_module_normalize", |mut engine: In<'_>, importer: u32, name: u32| {
        engine.ask_for_text("resolve", &[importer, name]).map(|(at, _)| at)
    })?;
    linker.func_wrap(
        "env",
        "host_module_load",
        |mut engine: In<'_>, name: u32, length_at: u32| -> Result<u32> {
            let (at, length) = engine.ask_for_text("load", &[name])?;
            engine.memory()?.write(&mut engine, length_at as usize, &length.to_le_bytes())?;
            Ok(at)
        },
    )?;
    Ok(())
}

pub fn run(store: &mut Store<Instance>, instance: wasmtime::Instance) -> Result<u8> {
    let mut engine = Outside(store, instance);
    let steps: [(&str, &[u32]); 5] = [
        ("_initialize", &[]),
        ("qjs_init", &[]),
        ("qjs_set_max_stack_size", &[STACK]),
        ("qjs_set_module_loader", &[1]),
        ("qjs_set_promise_rejection_handler", &[1]),
    ];
    steps.into_iter().try_for_each(|(name, arguments)| engine.call(name, arguments).map(drop))?;
    let program =
        engine.evaluate(format!("(host) => {{{}}}", PRELUDE.concat()).as_bytes(), "gabion", false)?;
    let host = engine.call_with("qjs_new_host_function", b"host", &[3])?;
    let list = engine.place(&host.to_le_bytes())?;
    engine.call("qjs_call", &[program, program, 1, list])?;
    // The prelude ends by `exit`, whatever the script does.
    let thrown = engine.call("qjs_get_exception", &[])?;
    bail!("{}", engine.text(thrown)?)
}
