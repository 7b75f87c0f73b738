//! What to do next after an error.

use std::error::Error;

use millrace_client::Error as ClientError;

/// For the errors whose own text, which programs get too, does not say.
pub fn next_step(error: &(dyn Error + 'static)) -> Option<&'static str> {
    let error = error.downcast_ref::<ClientError>()?;
    Some(match (error, error.code().unwrap_or_default()) {
        (ClientError::Connect { .. }, _) => {
            "start a broker with `millrace serve`, or name one with --server; one with TLS needs --tls"
        }
        (ClientError::Timeout(_), _) => {
            "see `millrace cluster status` and the broker's log, or raise --timeout"
        }
        (_, "topic_not_found") => {
            "see `millrace topic list`, or make it with `millrace topic create`"
        }
        (_, "topic_already_exists") => "change it with `millrace topic alter`",
        (_, "partition_not_found" | "OFFSET_OUT_OF_RANGE") => {
            "`millrace topic describe` shows what there is"
        }
        (_, "distribution_not_enabled") => {
            "this is a single node; see `millrace top`, or give it a [cluster] section"
        }
        (_, "group_not_found") => "see `millrace group list`",
        (_, "group_in_use") => "stop its consumers first; `millrace group describe` names them",
        (_, "transaction_not_found") => "see `millrace txn list`",
        (_, "user_not_found") => "see `millrace user list`",
        (_, "authentication_required") => "log in with --user and --token-file",
        (_, "authentication_failed") => "check --user and its token",
        (_, "NOT_AUTHORIZED_FOR_OPERATION") => {
            "an administrator can grant that with `millrace user alter`"
        }
        (_, "NOT_AUTHORIZED_FOR_TOPIC") => {
            "`millrace topic describe` shows its auth_policy and lists"
        }
        (_, "storage_failed" | "storage_damaged") => {
            "see the broker's log, then `millrace log check`"
        }
        _ => return None,
    })
}
