//! Stands in for the vendors' models. Each has the agent write a file, then run a command, and then say that it is done.

use serde_json::{Value, json};

use crate::support::web::Call;

pub const FILE: &str = "notes.txt";
pub const CONTENT: &str = "written by the agent\n";
/// Its output goes back to the model, with all of the environment.
pub const COMMAND: &str = "cp notes.txt copied.txt; env";
pub const LAST_WORDS: &str = "The task is finished.";

pub fn answer(call: &mut Call<'_>, project: &str) {
    call.upstream.note(String::from_utf8_lossy(&call.body));
    let request: Value = serde_json::from_slice(&call.body).unwrap_or_default();
    let file = format!("{project}/{FILE}");
    let events = match (call.method(), call.path()) {
        // Codex then goes on without a WebSocket.
        _ if !call.header("upgrade").is_empty() => return call.reply("426 Upgrade Required", ""),
        ("POST", "/v1/messages") => messages(&request, &file),
        ("POST", "/v1/responses") => responses(&request),
        ("GET", "/models") => {
            let limits = json!({ "max_context_window_tokens": 128_000, "max_prompt_tokens": 120_000, "max_output_tokens": 8000 });
            let capabilities = json!({ "type": "chat", "family": "stand-in", "limits": limits, "supports": { "tool_calls": true, "streaming": true } });
            let model = json!({ "id": "stand-in", "name": "stand-in", "model_picker_enabled": true, "capabilities": capabilities });
            return call.reply("200 OK", json!({ "data": [model] }).to_string());
        }
        ("POST", "/v1/chat/completions" | "/chat/completions") => completions(&request, &file),
        ("POST", "/v1internal:loadCodeAssist") => {
            return call.reply(
                "200 OK",
                json!({ "currentTier": { "id": "free-tier" }, "cloudaicompanionProject": "project" })
                    .to_string(),
            );
        }
        ("POST", "/v1internal:streamGenerateContent") => contents(&request["request"], &file)
            .into_iter()
            .map(|response| json!({ "response": response }))
            .collect(),
        ("POST", path) if path.ends_with(":streamGenerateContent") => contents(&request, &file),
        _ => return call.reply("404 Not Found", "{}"),
    };
    call.begin_chunks();
    for event in events {
        let name = event["type"].as_str().map(|name| format!("event: {name}\n")).unwrap_or_default();
        call.chunk(&format!("{name}data: {event}\n\n"));
    }
    call.chunk("");
}

/// How many tools have run. A request that offers none wants only words.
fn step(request: &Value, history: &str, mark: &str) -> usize {
    if request["tools"].as_array().is_none_or(Vec::is_empty) {
        2
    } else {
        request[history].to_string().matches(mark).count()
    }
}

fn messages(request: &Value, file: &str) -> Vec<Value> {
    let step = step(request, "messages", "\"tool_result\"");
    let tool = |name: &str, input: Value| {
        let block = json!({ "type": "tool_use", "id": format!("toolu_{step}"), "name": name, "input": {} });
        (block, json!({ "type": "input_json_delta", "partial_json": input.to_string() }), "tool_use")
    };
    let (block, delta, reason) = match step {
        0 => tool("Write", json!({ "file_path": file, "content": CONTENT })),
        1 => tool("Bash", json!({ "command": COMMAND })),
        _ => (
            json!({ "type": "text", "text": "" }),
            json!({ "type": "text_delta", "text": LAST_WORDS }),
            "end_turn",
        ),
    };
    let usage = json!({ "input_tokens": 1, "output_tokens": 1 });
    let message = json!({ "id": format!("msg_{step}"), "type": "message", "role": "assistant", "model": request["model"], "content": [], "usage": usage });
    vec![
        json!({ "type": "message_start", "message": message }),
        json!({ "type": "content_block_start", "index": 0, "content_block": block }),
        json!({ "type": "content_block_delta", "index": 0, "delta": delta }),
        json!({ "type": "content_block_stop", "index": 0 }),
        json!({ "type": "message_delta", "delta": { "stop_reason": reason }, "usage": usage }),
        json!({ "type": "message_stop" }),
    ]
}

fn responses(request: &Value) -> Vec<Value> {
    let step = step(request, "input", "_call_output\"");
    let run = |command: String| json!({ "type": "function_call", "call_id": format!("call_{step}"), "name": "exec_command", "arguments": json!({ "cmd": command }).to_string() });
    let item = match step {
        0 => run(format!(
            "apply_patch <<'END'\n*** Begin Patch\n*** Add File: {FILE}\n+{CONTENT}*** End Patch\nEND"
        )),
        1 => run(COMMAND.to_owned()),
        _ => {
            json!({ "type": "message", "role": "assistant", "content": [{ "type": "output_text", "text": LAST_WORDS }] })
        }
    };
    let response = json!({ "id": format!("resp_{step}") });
    vec![
        json!({ "type": "response.created", "response": response }),
        json!({ "type": "response.output_item.done", "item": item }),
        json!({ "type": "response.completed", "response": response }),
    ]
}

fn completions(request: &Value, file: &str) -> Vec<Value> {
    let step = step(request, "messages", "\"tool_call_id\"");
    let tool = |name: &str, input: Value| {
        let function = json!({ "name": name, "arguments": input.to_string() });
        (
            json!({ "role": "assistant", "tool_calls": [{ "index": 0, "id": format!("call_{step}"), "type": "function", "function": function }] }),
            "tool_calls",
        )
    };
    let (delta, reason) = match step {
        0 => tool("create", json!({ "path": file, "file_text": CONTENT })),
        1 => tool("bash", json!({ "command": COMMAND, "description": "Copy it" })),
        _ => (json!({ "role": "assistant", "content": LAST_WORDS }), "stop"),
    };
    let choices = json!([{ "index": 0, "delta": delta, "finish_reason": reason }]);
    vec![
        json!({ "id": format!("chat_{step}"), "object": "chat.completion.chunk", "created": 1, "model": request["model"], "choices": choices }),
    ]
}

fn contents(request: &Value, file: &str) -> Vec<Value> {
    let part = match step(request, "contents", "\"functionResponse\"") {
        0 => {
            json!({ "functionCall": { "name": "write_file", "args": { "file_path": file, "content": CONTENT } } })
        }
        1 => json!({ "functionCall": { "name": "run_shell_command", "args": { "command": COMMAND } } }),
        _ => json!({ "text": LAST_WORDS }),
    };
    vec![
        json!({ "candidates": [{ "content": { "role": "model", "parts": [part] }, "finishReason": "STOP" }] }),
    ]
}
