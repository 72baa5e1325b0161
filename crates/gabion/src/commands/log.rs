//! `log`.

use gabion_base::Result;
use gabion_engine::operation::{LogForm, LogRequest, Operation};
use gabion_store::Store;

use crate::arguments;
use crate::frontend::perform;

pub fn log(store: &Store, arguments: arguments::Log) -> Result<()> {
    perform(store, Operation::Log(request(arguments)))
}

/// Returns the request that the flags stand for.
pub fn request(arguments: arguments::Log) -> LogRequest {
    let arguments::Log { name, types, since, until, tree, follow, format } = arguments;
    let form = if format.json {
        LogForm::Json
    } else if tree {
        LogForm::Tree
    } else {
        LogForm::Lines
    };
    LogRequest { name, types, since, until, form, follows: follow }
}
