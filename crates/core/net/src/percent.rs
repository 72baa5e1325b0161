//! Which characters are percent-encoded when a value is put in a URL.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC};

/// Every character but the unreserved ones, which a URL never needs to escape (RFC 3986, section 2.3).
pub const PERCENT_ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
