//! Sends the requests of bashkit's own `http` tool through the gateway.

use std::sync::Arc;

use bashkit::{HttpResponse, HttpTransport, HttpTransportError, HttpTransportRequest, async_trait};
use gabion_light::Process;
use gabion_light::http::{Failure, Reply};

/// The transport that makes a process's requests.
pub struct GatewayTransport(pub Arc<Process>);

#[async_trait]
impl HttpTransport for GatewayTransport {
    async fn execute(&self, request: HttpTransportRequest) -> Result<HttpResponse, HttpTransportError> {
        let fetch = self.0.fetch(
            request.method.as_str(),
            &request.url,
            &request.headers,
            request.body.unwrap_or_default(),
        );
        match tokio::time::timeout(request.timeout, fetch).await.map_err(|_| HttpTransportError::Timeout)? {
            Ok(Reply { status, headers, body }) => Ok(HttpResponse { status, headers, body }),
            Err(failure @ Failure::Denied(_)) => Err(HttpTransportError::Denied(failure.to_string())),
            Err(failure @ Failure::TooLarge) => Err(HttpTransportError::TooLarge(failure.to_string())),
            Err(failure) => Err(HttpTransportError::Transport(failure.to_string())),
        }
    }
}
