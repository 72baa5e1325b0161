//! Serves a set of tools through the SDK.

use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gabion_base::{Error, Result};
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, ListToolsResult,
    PaginatedRequestParams, ProgressNotificationParam, ServerCapabilities, ServerConfig,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use serde_json::Value;
use tokio::sync::Semaphore;

use crate::{excerpt, lines};

const MAX_CALLS: usize = 64;
/// How often a running call reports progress. Clients give up on a call that is silent for long.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

/// The future that an asynchronous method of a trait returns. It is boxed so that the trait can be used as `dyn`.
pub type Reply<'a, T> = Pin<Box<dyn Future<Output = Result<T>> + Send + 'a>>;

/// What a call of a tool returns.
pub enum ToolOutput {
    Text(String),
    /// An image, encoded in base64.
    Png(String),
    /// The result of a server behind the gateway, which is passed on unchanged.
    Forwarded(CallToolResult),
    /// There is no such tool, or it is not offered to this client.
    UnknownTool,
}

/// A set of tools that can be served over MCP.
pub trait Toolbox: Send + Sync {
    /// Returns the text that tells a model how to use the tools.
    fn instructions(&self) -> String;

    /// Returns the tools as the array that `tools/list` replies with.
    fn list(&self) -> Reply<'_, Value>;

    /// Calls a tool. An error is shown to the model. The future is dropped if the client gives up.
    fn call(&self, name: String, arguments: Value) -> Reply<'_, ToolOutput>;
}

/// Adapts a [`Toolbox`] to the SDK, and limits how many calls run at once.
#[derive(Clone)]
pub struct Handler {
    toolbox: Arc<dyn Toolbox>,
    call_permits: Arc<Semaphore>,
}

fn describe_error(error: Error) -> String {
    let text = match error.fix {
        Some(fix) => format!("{}\nfix: {fix}", error.message),
        None => error.message,
    };
    excerpt::shorten(&text, "the rest is lost")
}

impl Handler {
    pub fn new(toolbox: impl Toolbox + 'static) -> Self {
        Self { toolbox: Arc::new(toolbox), call_permits: Arc::new(Semaphore::new(MAX_CALLS)) }
    }

    /// Serves the tools until the client closes standard input.
    pub async fn serve_stdio(self) -> Result<()> {
        let transport = lines::LineTransport::new(tokio::io::stdin(), tokio::io::stdout());
        match self.serve(transport).await {
            Ok(running) => {
                let _ = running.waiting().await;
            }
            Err(rmcp::service::ServerInitializeError::ConnectionClosed(_)) => {}
            Err(error) => return Err(Error::new(format!("the client did not begin as MCP does: {error}"))),
        }
        Ok(())
    }
}

/// Sends progress notifications, if the client has asked for them. It never returns.
async fn report_progress(context: &RequestContext<RoleServer>) {
    let began = Instant::now();
    let Some(token) = context.meta.get_progress_token() else {
        return std::future::pending().await;
    };
    loop {
        tokio::time::sleep(PROGRESS_INTERVAL).await;
        let seconds = began.elapsed().as_secs();
        let progress = ProgressNotificationParam::new(token.clone(), seconds as f64)
            .with_message(format!("running for {seconds} s"));
        let _ = context.peer.notify_progress(progress).await;
    }
}

impl ServerHandler for Handler {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("gabion", env!("CARGO_PKG_VERSION")))
            .with_instructions(self.toolbox.instructions())
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> std::result::Result<ListToolsResult, ErrorData> {
        let tools = self
            .toolbox
            .list()
            .await
            .map_err(|error| ErrorData::internal_error(describe_error(error), None))?;
        serde_json::from_value(tools)
            .map(ListToolsResult::with_all_items)
            .map_err(|error| ErrorData::internal_error(error.to_string(), None))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> std::result::Result<CallToolResponse, ErrorData> {
        let busy = |_| ErrorData::internal_error(format!("{MAX_CALLS} calls are under way already"), None);
        let _permit = self.call_permits.try_acquire().map_err(busy)?;
        let name = &request.name;
        let output = tokio::select! {
            output = self.toolbox.call(name.to_string(), request.arguments.unwrap_or_default().into()) => output,
            () = context.ct.cancelled() => Err(Error::new("the call was cancelled")),
            () = report_progress(&context) => Err(Error::new("the call was given up")),
        };
        Ok(CallToolResponse::Complete(match output {
            Ok(ToolOutput::Text(text)) => CallToolResult::success(vec![ContentBlock::text(text)]),
            Ok(ToolOutput::Png(data)) => {
                CallToolResult::success(vec![ContentBlock::image(data, "image/png")])
            }
            Ok(ToolOutput::Forwarded(result)) => result,
            Ok(ToolOutput::UnknownTool) => {
                let name = gabion_base::text::escape(&name[..name.floor_char_boundary(200)]);
                return Err(ErrorData::invalid_params(format!("there is no tool called {name}"), None));
            }
            Err(error) => CallToolResult::error(vec![ContentBlock::text(describe_error(error))]),
        }))
    }
}
