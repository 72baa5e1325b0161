//! A bare client of `gabion serve`, for what no SDK would send. It speaks HTTP/1.0, where a reply ends with its
//! connection.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

#[derive(Clone)]
pub struct Client {
    pub address: String,
    headers: Vec<(String, String)>,
}

/// Its body has yet to be read.
pub struct Reply {
    pub status: u16,
    pub head: String,
    pub body: BufReader<TcpStream>,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub text: String,
}

impl Client {
    pub fn new(address: &str) -> Self {
        Self { address: address.to_owned(), headers: Vec::new() }
    }

    pub fn with(&self, name: &str, value: &str) -> Self {
        let others = self.headers.iter().filter(|(known, _)| known != name).cloned();
        Self { headers: others.chain([(name.to_owned(), value.to_owned())]).collect(), ..self.clone() }
    }

    /// Sends the head of a request. `line` is its method and its target.
    pub fn open(&self, line: &str, length: u64) -> io::Result<TcpStream> {
        let mut stream = TcpStream::connect(&self.address)?;
        stream.set_nodelay(true).and_then(|()| stream.set_read_timeout(Some(Duration::from_secs(180))))?;
        let mut headers: String =
            self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        headers.extend((!headers.contains("Host:")).then(|| format!("Host: {}\r\n", self.address)));
        stream
            .write_all(format!("{line} HTTP/1.0\r\n{headers}Content-Length: {length}\r\n\r\n").as_bytes())?;
        Ok(stream)
    }

    pub fn send(&self, line: &str, body: &[u8]) -> io::Result<Reply> {
        let mut stream = self.open(line, body.len() as u64)?;
        // A refusal may come first.
        let _ = stream.write_all(body);
        Reply::of(stream)
    }

    #[track_caller]
    pub fn call(&self, line: &str, body: impl ToString) -> Answer {
        self.send(line, body.to_string().as_bytes()).and_then(Reply::whole).unwrap()
    }

    #[track_caller]
    pub fn get(&self, target: &str) -> Answer {
        self.call(&format!("GET {target}"), "")
    }

    /// A sandbox of `base`, unless `fields` name another template.
    pub fn try_to_create(&self, mut fields: Value) -> io::Result<Answer> {
        fields.as_object_mut().unwrap().entry("templateID").or_insert("base".into());
        self.send("POST /v2/sandboxes", fields.to_string().as_bytes())?.whole()
    }

    #[track_caller]
    pub fn create(&self, fields: Value) -> Sandbox {
        self.sandbox(&self.try_to_create(fields).unwrap().is(201).json())
    }

    pub fn sandbox(&self, credentials: &Value) -> Sandbox {
        let [id, token] =
            ["sandboxID", "envdAccessToken"].map(|name| credentials[name].as_str().unwrap().to_owned());
        let inside = Self::new(&self.address).with("E2b-Sandbox-Id", &id).with("X-Access-Token", &token);
        Sandbox { id, token, inside: inside.with("Content-Type", "application/json"), owner: self.clone() }
    }
}

impl Reply {
    pub fn of(stream: TcpStream) -> io::Result<Self> {
        let (mut body, mut head) = (BufReader::with_capacity(256 << 10, stream), String::new());
        while !head.ends_with("\r\n\r\n") {
            (body.read_line(&mut head)? > 0).then_some(()).ok_or(io::ErrorKind::UnexpectedEof)?;
        }
        Ok(Self { status: head[9..12].parse().unwrap(), head, body })
    }

    pub fn whole(mut self) -> io::Result<Answer> {
        let mut bytes = Vec::new();
        // A server that refuses a request before its end resets the connection.
        self.body
            .read_to_end(&mut bytes)
            .or_else(|error| if self.status >= 400 { Ok(0) } else { Err(error) })?;
        Ok(Answer { status: self.status, text: String::from_utf8_lossy(&bytes).into_owned() })
    }

    /// The next message of a stream.
    pub fn message(&mut self) -> io::Result<Value> {
        let mut head = [0; 5];
        self.body.read_exact(&mut head)?;
        let mut message = vec![0; u32::from_be_bytes(head[1..].try_into().unwrap()) as usize];
        self.body.read_exact(&mut message)?;
        Ok(serde_json::from_slice(&message)?)
    }

    /// The next piece of a command's output.
    pub fn output(&mut self) -> io::Result<String> {
        loop {
            if let Some(text) = output_in(&self.message()?) {
                return Ok(text);
            }
        }
    }

    /// All further output of a command, and then its status if that is not 0, or the call's error.
    pub fn rest(mut self) -> io::Result<String> {
        let mut text = String::new();
        loop {
            let message = self.message()?;
            text.extend(output_in(&message));
            if message["event"].is_null() || !message["event"]["end"].is_null() {
                let error =
                    message["error"]["message"].as_str().or(message["event"]["end"]["error"].as_str());
                return Ok(text + error.unwrap_or_default());
            }
        }
    }
}

fn output_in(message: &Value) -> Option<String> {
    let encoded = message["event"]["data"].as_object()?.values().next()?.as_str()?;
    Some(String::from_utf8_lossy(&STANDARD.decode(encoded).unwrap()).into_owned())
}

impl Answer {
    #[track_caller]
    pub fn is(self, status: u16) -> Self {
        assert_eq!(self.status, status, "{}", self.text);
        self
    }

    #[track_caller]
    pub fn says(self, words: &str) -> Self {
        assert!(self.text.contains(words), "no {words:?} in {self:?}");
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap_or_else(|_| panic!("{self:?}"))
    }
}

#[derive(Clone)]
pub struct Sandbox {
    pub id: String,
    pub token: String,
    /// For commands and files.
    pub inside: Client,
    pub owner: Client,
}

impl Sandbox {
    /// A call of the control plane. `rest` follows the sandbox's id.
    #[track_caller]
    pub fn call(&self, method: &str, rest: &str, body: impl ToString) -> Answer {
        self.owner.call(&format!("{method} /sandboxes/{}{rest}", self.id), body)
    }

    pub fn stream(&self, method: &str, message: &Value) -> io::Result<Reply> {
        let message = message.to_string();
        let framed = [&[0][..], &(message.len() as u32).to_be_bytes(), message.as_bytes()].concat();
        self.inside.with("Content-Type", "application/connect+json").send(&format!("POST /{method}"), &framed)
    }

    /// As the SDKs start a command.
    pub fn start(&self, script: &str) -> io::Result<Reply> {
        self.stream(
            "process.Process/Start",
            &json!({ "process": { "cmd": "/bin/bash", "args": ["-l", "-c", script] } }),
        )
    }

    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        self.start(script).and_then(Reply::rest).unwrap()
    }

    /// Starts a command and leaves it. Returns its pid.
    #[track_caller]
    pub fn leave(&self, script: &str) -> u64 {
        self.start(script).unwrap().message().unwrap()["event"]["start"]["pid"].as_u64().unwrap()
    }

    pub fn attach(&self, pid: u64) -> Reply {
        self.stream("process.Process/Connect", &json!({ "process": { "pid": pid } })).unwrap()
    }

    #[track_caller]
    pub fn type_in(&self, pid: u64, text: &str) {
        let input = json!({ "process": { "pid": pid }, "input": { "stdin": STANDARD.encode(text) } });
        self.inside.call("POST /process.Process/SendInput", input).is(200);
    }

    /// `running`, `paused` or `gone`.
    pub fn state(&self) -> String {
        self.call("GET", "", "").json()["state"].as_str().unwrap_or("gone").to_owned()
    }
}
