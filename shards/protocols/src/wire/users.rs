//! LIST_USERS, CHANGE_USER and SET_TOKEN.

use std::sync::Arc;

use millrace_model::Permission;
use millrace_state::access::{
    AccessError, Permissions, Quotas, TOKEN_BYTES_MAX, User, UserChange, UserEdit, check_user_name,
};
use millrace_state::{Error, Operation, settings};
use millrace_wire::v2::extension::{UserDescription, UserList};
use millrace_wire::v2::{Fields, TypedError};

use super::Call;
use super::errors::Refusal;
use crate::connection::{Reply, Step};

const QUOTAS: [(&str, Operation); 2] = [
    ("write_quota", Operation::Write),
    ("read_quota", Operation::Read),
];

pub(super) fn list(call: &Call) -> Step {
    Step::Query(call.run(async |call| {
        call.session.shard.current_catalog().await?;
        let known = call.session.shard.users();
        let describe = |user: Arc<User>| UserDescription {
            name: user.name.to_string(),
            permissions: user.permissions.iter().map(|it| it.name().into()).collect(),
            configured: known.is_configured(&user.name),
            write_quota: user.quotas.write,
            read_quota: user.quotas.read,
        };
        let users = known.list().into_iter().map(describe).collect();
        Ok(call.json(&serde_json::json!(UserList { users })))
    }))
}

fn name(fields: Fields<'_, '_>) -> Result<Arc<str>, Refusal> {
    let name = fields.required_text("name")?;
    check_user_name(name).map_err(Error::from)?;
    Ok(name.into())
}

fn token(fields: Fields<'_, '_>) -> Result<Vec<u8>, TypedError> {
    let token = fields.required_bytes("new_token")?;
    // SASL PLAIN parts its fields with NUL.
    if token.len() > TOKEN_BYTES_MAX || token.contains(&0) {
        let reason = format!("a token is 1 to {TOKEN_BYTES_MAX} bytes, none of them NUL");
        return Err(fields.invalid("new_token").with_reason(reason));
    }
    Ok(token.into())
}

fn permissions(fields: Fields<'_, '_>) -> Result<Option<Permissions>, TypedError> {
    let parse = |list: &str| Permissions::parse(list.split_terminator(','));
    let parsed = fields.text("permissions")?.map(parse).transpose();
    parsed.map_err(|reason| fields.invalid("permissions").with_reason(reason))
}

/// `None` if the field is absent.
fn quota(fields: Fields<'_, '_>, name: &str) -> Result<Option<Option<u64>>, TypedError> {
    let parsed = fields.text(name)?.map(settings::rate).transpose();
    parsed.map_err(|reason| fields.invalid(name).with_reason(reason))
}

async fn make(call: &Call, name: &str, change: UserChange) -> Result<Reply, Refusal> {
    let session = &call.session;
    // Some nodes may not have told the catalog of their configured users yet.
    if session.shard.users().is_configured(name) && !matches!(change, UserChange::Add(_)) {
        return Err(Error::from(AccessError::Configured).into());
    }
    millrace_broker::services::catalog::change_user(&session.shard, session.principal(), change)
        .await?;
    Ok(call.line(|line| _ = line.field("name", name)))
}

pub(super) fn change(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let name = name(fields)?;
    let change = match fields.required_text("action")? {
        "add" => return add(call, name, fields),
        "remove" => UserChange::Remove(name.clone()),
        "alter" => {
            let mut amendments = Vec::from_iter(permissions(fields)?.map(UserEdit::Permissions));
            for (field, operation) in QUOTAS {
                amendments.extend(quota(fields, field)?.map(|it| UserEdit::Quota(operation, it)));
            }
            UserChange::Amend(name.clone(), amendments)
        }
        _ => return Err(fields.invalid("action").into()),
    };
    Ok(Step::Barrier(
        call.run(async move |call| make(&call, &name, change).await),
    ))
}

fn add(call: &Call, name: Arc<str>, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let (token, permissions) = (token(fields)?, permissions(fields)?.unwrap_or_default());
    let quotas = Quotas {
        write: quota(fields, "write_quota")?.flatten(),
        read: quota(fields, "read_quota")?.flatten(),
    };
    Ok(Step::Barrier(call.run(async move |call| {
        let user = User {
            name: name.clone(),
            permissions,
            quotas,
            secret: call.session.logins().hash(token).await?,
            generation: call.session.caller.host().random(),
        };
        make(&call, &name, UserChange::Add(Arc::new(user))).await
    })))
}

/// Users may set their own token. That ends every login made with the old one, this one too.
pub(super) fn set_token(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let (name, token) = (name(fields)?, token(fields)?);
    if call.session.user().is_none_or(|user| user.name != name) {
        call.session.admit(&[Permission::Admin])?;
    }
    Ok(Step::Barrier(call.run(async move |call| {
        let token = UserEdit::Token {
            secret: call.session.logins().hash(token).await?,
            generation: call.session.caller.host().random(),
        };
        make(&call, &name, UserChange::Amend(name.clone(), vec![token])).await
    })))
}
