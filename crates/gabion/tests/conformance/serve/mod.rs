//! `gabion serve`, through a bare client. The SDKs' own view of it is tested in `tests/e2b`.

mod ceiling;
mod input;
mod keys;
mod network;
mod own;
mod restarts;
