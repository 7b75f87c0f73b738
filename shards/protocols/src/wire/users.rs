//! LIST_USERS, CHANGE_USER, SET_TOKEN and SET_SIGNING_SECRET.

use std::sync::Arc;

use millrace_broker::api::{ChangeUser, ListUsers, ListedUser, SetToken, UserAction};
use millrace_state::access::{
    Permissions, Quotas, SigningSecret, TOKEN_BYTES_MAX, UserEdit, check_user_name,
};
use millrace_state::{Error, Operation, settings};
use millrace_wire::v2::extension::{UserDescription, UserList};
use millrace_wire::v2::{Fields, TypedError};

use super::call::{Call, Handled};
use super::errors::Refusal;
use super::payload::Payload;
use crate::connection::Reply;

const QUOTAS: [(&str, Operation); 2] = [
    ("write_quota", Operation::Write),
    ("read_quota", Operation::Read),
];

pub(super) fn list(call: &Call) -> Handled {
    call.query(async |call| {
        let describe = |user: ListedUser| UserDescription {
            name: user.name.to_string(),
            permissions: user.permissions.iter().map(|it| it.name().into()).collect(),
            configured: user.is_configured,
            has_token: !user.credentials.is_empty(),
            has_signing_secret: user.has_signing_secret,
            write_quota: user.quotas.write,
            read_quota: user.quotas.read,
        };
        let listed = call.send(ListUsers).await?;
        let (outline, users) = (
            UserList { users: Vec::new() },
            listed.into_iter().map(describe),
        );
        Payload::new(&call)
            .json_reply(&outline, "users", users)
            .await
    })
}

fn name(fields: Fields<'_, '_>) -> Result<Arc<str>, Refusal> {
    let name = fields.required_text("name")?;
    check_user_name(name).map_err(Error::from)?;
    Ok(name.into())
}

fn token(fields: Fields<'_, '_>) -> Result<Vec<u8>, TypedError> {
    let token = fields.required_bytes("new_token")?;
    // SASL PLAIN separates its fields with NUL.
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

async fn send(call: &Call, name: Arc<str>, action: UserAction) -> Result<Reply, Refusal> {
    let change = ChangeUser {
        name: name.clone(),
        action,
    };
    call.send(change).await?;
    Ok(call.line(|line| _ = line.field("name", name)))
}

pub(super) fn change(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let name = name(fields)?;
    let action = match fields.required_text("action")? {
        "add" => return add(call, name, fields),
        "remove" => UserAction::Remove,
        "alter" => {
            let mut edits = Vec::from_iter(permissions(fields)?.map(UserEdit::Permissions));
            for (field, operation) in QUOTAS {
                edits.extend(quota(fields, field)?.map(|it| UserEdit::Quota(operation, it)));
            }
            UserAction::Amend(edits)
        }
        _ => return Err(fields.invalid("action").into()),
    };
    call.barrier(async move |call| send(&call, name, action).await)
}

fn add(call: &Call, name: Arc<str>, fields: Fields<'_, '_>) -> Handled {
    let token = match (fields.text("login")?, fields.text("new_token")) {
        (None, _) => Some(token(fields)?),
        (Some("external"), Ok(None)) => None,
        _ => return Err(fields.invalid("login").into()),
    };
    let permissions = permissions(fields)?.unwrap_or_default();
    let quotas = Quotas {
        write: quota(fields, "write_quota")?.flatten(),
        read: quota(fields, "read_quota")?.flatten(),
    };
    call.barrier(async move |call| {
        let secret = match token {
            Some(token) => Box::new(call.session.logins().hash(token).await?),
            None => Box::default(),
        };
        send(
            &call,
            name,
            UserAction::Add {
                permissions,
                quotas,
                secret,
            },
        )
        .await
    })
}

pub(super) fn set_token(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let (name, token) = (name(fields)?, token(fields)?);
    call.barrier(async move |call| {
        let set = SetToken {
            name: name.clone(),
            secret: Box::pin(call.session.logins().hash(token)),
        };
        call.send(set).await?;
        Ok(call.line(|line| _ = line.field("name", name)))
    })
}

pub(super) fn set_signing_secret(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let name = name(fields)?;
    let secret = match fields.required_text("action")? {
        "set" => Some(fields.required_bytes("new_secret")?),
        "remove" => None,
        _ => return Err(fields.invalid("action").into()),
    };
    if secret.is_some_and(|it| !(1..=TOKEN_BYTES_MAX).contains(&it.len())) {
        let reason = format!("a signing secret is 1 to {TOKEN_BYTES_MAX} bytes");
        return Err(fields.invalid("new_secret").with_reason(reason).into());
    }
    let edit = UserEdit::SigningSecret(secret.map(SigningSecret::new));
    call.barrier(async move |call| send(&call, name, UserAction::Amend(vec![edit])).await)
}
