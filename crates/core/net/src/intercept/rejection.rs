//! The response that the gateway itself gives to a request that it does not pass on, or whose reply it does not.

use gabion_base::text;
use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderValue};
use hyper::{Response, StatusCode};

use super::body::ResponseBody;

pub(super) struct Rejection {
    pub status: StatusCode,
    pub reason: String,
    /// The command-line flag that would allow the request.
    pub remedy: Option<String>,
    /// For a git push, the refusal in git's own protocol. It is sent instead of the status and the reason.
    pub git_report: Option<Vec<u8>>,
}

impl Rejection {
    pub fn new(status: StatusCode, reason: impl Into<String>) -> Self {
        Self { status, reason: reason.into(), remedy: None, git_report: None }
    }

    /// Rejects a request that is malformed, or that a server could read differently than the gateway does.
    pub fn bad_request(reason: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, reason)
    }

    /// Rejects a request that the policy does not allow.
    pub fn forbidden(reason: impl Into<String>) -> Self {
        Self::new(StatusCode::FORBIDDEN, reason)
    }

    pub fn into_response(self) -> Response<ResponseBody> {
        if let Some(report) = self.git_report {
            return fixed_response(StatusCode::OK, "application/x-git-receive-pack-result", report);
        }
        let advice = self.remedy.map(|flag| format!("; to let it through, add: {flag}")).unwrap_or_default();
        let message = format!("gabion: {}{advice}\n", text::escape(self.reason));
        fixed_response(self.status, "text/plain; charset=utf-8", message.into_bytes())
    }
}

fn fixed_response(status: StatusCode, content_type: &'static str, body: Vec<u8>) -> Response<ResponseBody> {
    let length = body.len();
    let mut response = Response::new(ResponseBody::fixed(body));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(CONTENT_LENGTH, length.into());
    response
}
