//! LIST_ACLS and CHANGE_ACLS.

use std::collections::BTreeSet;

use millrace_broker::api::{AddAcls, ListAcls, RemoveAcls};
use millrace_model::acl::{Acl, ResourceType};
use millrace_state::Error;
use millrace_state::access::check_acl;
use millrace_wire::v2::Fields;
use millrace_wire::v2::extension::{ACLS_TEXT_BYTES_MAX, AclList};

use super::call::{Call, Handled};
use super::payload::Payload;

pub(super) fn list(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let user = fields.text("user")?.map(String::from);
    let name = fields.text("name")?.map(String::from);
    let find = |name| (ResourceType::ALL.into_iter()).find(|it| it.name() == name);
    let resource = (fields.text("resource")?).map(|it| find(it).ok_or(fields.invalid("resource")));
    let resource = resource.transpose()?;
    call.query(async move |call| {
        let is_wanted = |acl: &Acl| {
            user.as_ref().is_none_or(|user| **user == *acl.user)
                && resource.is_none_or(|resource| resource == acl.resource)
                && name.as_ref().is_none_or(|name| acl.covers(name))
        };
        let acls = call.send(ListAcls(is_wanted)).await?;
        let outline = AclList::default();
        Payload::new(&call)
            .json_reply(&outline, "acls", acls.into_iter())
            .await
    })
}

pub(super) fn change(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let adds = match fields.required_text("action")? {
        "add" => true,
        "remove" => false,
        _ => return Err(fields.invalid("action").into()),
    };
    let text = fields.required_text("acls")?;
    if text.len() > ACLS_TEXT_BYTES_MAX {
        let reason = format!("it has over {ACLS_TEXT_BYTES_MAX} bytes; send fewer at once");
        return Err(fields.invalid("acls").with_reason(reason).into());
    }
    let acls: Vec<Acl> = serde_json::from_str(text).map_err(|error| {
        let reason = String::from_iter(error.to_string().chars().take(256));
        fields.invalid("acls").with_reason(reason)
    })?;
    acls.iter().try_for_each(check_acl).map_err(Error::from)?;
    call.barrier(async move |call| {
        let results = if adds {
            call.send(AddAcls(acls)).await?
        } else {
            let acls = BTreeSet::from_iter(acls);
            call.send(RemoveAcls(|acl: &Acl| acls.contains(acl)))
                .await?
        };
        let count = results.len();
        results.into_iter().try_for_each(|(_, result)| result)?;
        Ok(call.line(|line| _ = line.field("count", count)))
    })
}
