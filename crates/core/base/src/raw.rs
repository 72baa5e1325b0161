//! Serializes paths and arguments, which need not be UTF-8. Use it as `#[serde(with = "gabion_base::raw")]`.
//!
//! In JSON a value is a string if it is UTF-8, and otherwise an array of bytes.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use serde::de::{SeqAccess, Visitor};
use serde::{Deserializer, Serializer};

pub fn serialize<T: AsRef<OsStr>, S: Serializer>(value: &T, serializer: S) -> Result<S::Ok, S::Error> {
    let value = value.as_ref();
    if serializer.is_human_readable()
        && let Some(text) = value.to_str()
    {
        return serializer.serialize_str(text);
    }
    serializer.serialize_bytes(value.as_bytes())
}

pub fn deserialize<'de, T: From<OsString>, D: Deserializer<'de>>(deserializer: D) -> Result<T, D::Error> {
    let bytes = if deserializer.is_human_readable() {
        deserializer.deserialize_any(BytesVisitor)
    } else {
        deserializer.deserialize_bytes(BytesVisitor)
    };
    bytes.map(|bytes| OsString::from_vec(bytes).into())
}

/// Accepts a string, a byte string or an array of bytes.
struct BytesVisitor;

impl<'de> Visitor<'de> for BytesVisitor {
    type Value = Vec<u8>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a string or bytes")
    }

    fn visit_str<E>(self, text: &str) -> Result<Vec<u8>, E> {
        Ok(text.into())
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Vec<u8>, E> {
        Ok(bytes.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Vec<u8>, A::Error> {
        let mut bytes = Vec::new();
        while let Some(byte) = items.next_element()? {
            bytes.push(byte);
        }
        Ok(bytes)
    }
}

/// Serializes a list of paths or arguments in the same way.
pub mod list {
    use super::{Deserializer, OsStr, OsString, Serializer};
    use serde::{Deserialize, Serialize};

    #[derive(Serialize)]
    struct Borrowed<'a>(#[serde(with = "super")] &'a OsStr);

    #[derive(Deserialize)]
    struct Owned(#[serde(with = "super")] OsString);

    pub fn serialize<T: AsRef<OsStr>, S: Serializer>(values: &[T], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(values.iter().map(|value| Borrowed(value.as_ref())))
    }

    pub fn deserialize<'de, T: From<OsString>, D: Deserializer<'de>>(from: D) -> Result<Vec<T>, D::Error> {
        Ok(Vec::<Owned>::deserialize(from)?.into_iter().map(|value| value.0.into()).collect())
    }
}
