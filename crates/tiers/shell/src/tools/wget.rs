//! `wget`, for one file at a time.

use std::time::Duration;

use bashkit::async_trait;
use clap::Parser;
use gabion_light::files::FinalLink;

use super::web::{self, Request};
use super::{Tool, ToolCall, ToolResult};

/// Download files
#[derive(Parser)]
#[command(name = "wget", version = "(simulated)", args_override_self = true)]
pub struct Wget {
    /// Without effect: it shows no progress
    #[arg(short, long, alias = "no-verbose")]
    quiet: bool,
    #[arg(short = 'O', long, allow_hyphen_values = true)]
    output_document: Option<String>,
    #[arg(long)]
    spider: bool,
    #[arg(long)]
    header: Vec<String>,
    #[arg(short = 'U', long, default_value = "Wget/1.21")]
    user_agent: String,
    #[arg(long, allow_hyphen_values = true)]
    post_data: Option<String>,
    #[arg(short = 'T', long, alias = "connect-timeout", value_parser = web::seconds)]
    timeout: Option<Duration>,
    /// The most attempts. It makes one
    #[arg(short, long)]
    tries: Option<u32>,
    url: String,
}

#[async_trait]
impl Tool for Wget {
    const USAGE_STATUS: i32 = 2;

    async fn run(self, call: &mut ToolCall<'_>) -> ToolResult {
        let mut request = Request::new(&self.url, &self.header).map_err(|(_, message)| (1, message))?;
        let name = request.file_name().filter(|name| *name != "-").unwrap_or("index.html").to_owned();
        request.suggest("User-Agent", &self.user_agent);
        if let Some(data) = self.post_data {
            request.suggest("Content-Type", web::FORM);
            request.method = "POST".into();
            request.body = data.into();
        } else if self.spider {
            request.method = "HEAD".into();
        }
        let replies =
            request.send(call.process, true, self.timeout).await.map_err(|(_, message)| (4, message))?;
        let Some(reply) = replies.last() else { return Ok(0) };
        if reply.status >= 400 {
            return Err((8, format!("the server answered {}", reply.status)));
        }
        if self.spider {
            return Ok(0);
        }
        let target = self.output_document.unwrap_or_else(|| unused_name(call, &name));
        call.write(&target, &reply.body).await.map_err(|message| (3, message))?;
        Ok(0)
    }
}

/// Returns the first of `name`, `name.1`, `name.2` and so on that no file has.
fn unused_name(call: &ToolCall<'_>, name: &str) -> String {
    let mut candidate = name.to_owned();
    let mut number = 0;
    while call.process.files().stat(&call.directory.join(&candidate), FinalLink::NoFollow).is_ok() {
        number += 1;
        candidate = format!("{name}.{number}");
    }
    candidate
}
