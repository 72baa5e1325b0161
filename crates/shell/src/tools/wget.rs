//! `wget`, for one file at a time.

use std::time::Duration;

use bashkit::async_trait;
use clap::Parser;
use gabion_light::files::Last;

use super::web::{self, Request};
use super::{Call, Ending, Tool};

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
    const MISUSE: i32 = 2;

    async fn run(self, call: &mut Call<'_>) -> Ending {
        let mut request = Request::new(&self.url, &self.header).map_err(|(_, complaint)| (1, complaint))?;
        let name = request.file_name().filter(|name| *name != "-").unwrap_or("index.html").to_owned();
        request.suggest("User-Agent", &self.user_agent);
        if let Some(data) = self.post_data {
            request.suggest("Content-Type", web::FORM);
            (request.method, request.body) = ("POST".into(), data.into());
        } else if self.spider {
            request.method = "HEAD".into();
        }
        let replies =
            request.send(call.process, true, self.timeout).await.map_err(|(_, complaint)| (4, complaint))?;
        let Some(reply) = replies.last() else { return Ok(0) };
        if reply.status >= 400 {
            return Err((8, format!("the server answered {}", reply.status)));
        }
        let is_free =
            |name: &String| call.process.files().about(&call.directory.join(name), Last::Itself).is_err();
        let mut names = [name.clone()].into_iter().chain((1..).map(|number| format!("{name}.{number}")));
        match self.output_document.or_else(|| names.find(is_free)).filter(|_| !self.spider) {
            Some(target) => {
                call.write(&target, &reply.body).await.map(|()| 0).map_err(|complaint| (3, complaint))
            }
            None => Ok(0),
        }
    }
}
