//! DescribeAcls, CreateAcls and DeleteAcls.

use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::create_acls_response::AclCreationResult;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::delete_acls_response::{
    DeleteAclsFilterResult, DeleteAclsMatchingAcl,
};
use kafka_protocol::messages::describe_acls_response::{AclDescription, DescribeAclsResource};
use kafka_protocol::messages::{
    CreateAclsRequest, CreateAclsResponse, DeleteAclsRequest, DeleteAclsResponse,
    DescribeAclsRequest, DescribeAclsResponse,
};
use kafka_protocol::protocol::StrBytes;
use millrace_broker::api::{AddAcls, ListAcls, RemoveAcls};
use millrace_model::acl::{Acl, AclOperation, Effect, Hosts, Operations, ResourceType};
use millrace_runtime::pace;
use millrace_state::Error;
use millrace_state::access::{AccessError, check_acl};

use super::call::Call;
use super::errors::{Code, Refusal};
use super::text::text;
use super::topic_change;

/// In a filter, for each of the four kinds of number below.
const ANY: i8 = 1;
/// A filter's pattern type for all the ACLs that apply to a name.
const MATCH: i8 = 2;
const LITERAL: i8 = 3;
const PREFIXED: i8 = 4;
const USER: &str = "User:";

fn resource_number(resource: ResourceType) -> i8 {
    resource as i8 + 2
}

fn pattern_number(acl: &Acl) -> i8 {
    if acl.prefix { PREFIXED } else { LITERAL }
}

fn operation_number(operation: AclOperation) -> i8 {
    operation as i8 + 2
}

fn effect_number(effect: Effect) -> i8 {
    match effect {
        Effect::Deny => 2,
        Effect::Allow => 3,
    }
}

/// The field `authorized_operations` of a reply about a resource.
pub(super) fn operation_bits(resource: ResourceType, allowed: Operations) -> i32 {
    let operations = resource.operations().iter().filter(|it| allowed.has(*it));
    operations.map(|it| 1 << operation_number(it)).sum()
}

fn invalid(reason: &'static str) -> Refusal {
    Refusal::new(Code::InvalidRequest, reason)
}

/// As in Kafka, this is said before anything about the request's fields.
fn check_enabled(call: &Call) -> Result<(), Error> {
    match call.session.caller.has_authentication() {
        true => Ok(()),
        false => Err(AccessError::NoUsers.into()),
    }
}

fn read_acl(call: &Call, asked: &AclCreation) -> Result<Acl, Refusal> {
    check_enabled(call)?;
    let resource = (ResourceType::ALL.into_iter())
        .find(|it| resource_number(*it) == asked.resource_type)
        .ok_or(invalid(
            "an ACL is on a topic, a group, a transactional id or the cluster",
        ))?;
    let operation = AclOperation::all().find(|it| operation_number(*it) == asked.operation);
    let mut effects = [Effect::Allow, Effect::Deny].into_iter();
    let acl = Acl {
        resource,
        name: asked.resource_name.as_str().into(),
        prefix: match asked.resource_pattern_type {
            LITERAL => false,
            PREFIXED => true,
            _ => return Err(invalid("an ACL's pattern is literal or prefixed")),
        },
        user: (asked.principal.strip_prefix(USER))
            .ok_or(invalid("a principal is User:NAME or User:*"))?
            .into(),
        host: asked.host.parse().map_err(invalid)?,
        operation: operation.ok_or(invalid("the ACL's operation is not one that we have"))?,
        effect: (effects.find(|it| effect_number(*it) == asked.permission_type))
            .ok_or(invalid("an ACL allows or denies"))?,
    };
    check_acl(&acl).map_err(Error::from)?;
    Ok(acl)
}

/// The test that a filter stands for.
fn matcher(filter: &DeleteAclsFilter) -> Result<impl Fn(&Acl) -> bool, Refusal> {
    let pattern = filter.pattern_type_filter;
    let numbers = [
        filter.resource_type_filter,
        filter.operation,
        filter.permission_type,
    ];
    if !(ANY..=PREFIXED).contains(&pattern) || numbers.iter().any(|number| *number < ANY) {
        return Err(invalid("a filter has an unknown element"));
    }
    let host = (filter.host_filter.as_ref()).map(|host| host.parse::<Hosts>());
    let host = host.transpose().map_err(invalid)?;
    Ok(move |acl: &Acl| {
        let number = |wanted, actual| wanted == ANY || wanted == actual;
        let has_name = |name: &StrBytes| match pattern {
            MATCH => acl.covers(name),
            _ => **name == *acl.name,
        };
        number(filter.resource_type_filter, resource_number(acl.resource))
            && (pattern == MATCH || number(pattern, pattern_number(acl)))
            && filter.resource_name_filter.as_ref().is_none_or(has_name)
            && (filter.principal_filter.as_ref())
                .is_none_or(|it| it.strip_prefix(USER) == Some(&acl.user))
            && host.is_none_or(|host| host == acl.host)
            && number(filter.operation, operation_number(acl.operation))
            && number(filter.permission_type, effect_number(acl.effect))
    })
}

pub(super) async fn describe(call: Call, request: DescribeAclsRequest) -> DescribeAclsResponse {
    let filter = DeleteAclsFilter::default()
        .with_resource_type_filter(request.resource_type_filter)
        .with_resource_name_filter(request.resource_name_filter)
        .with_pattern_type_filter(request.pattern_type_filter)
        .with_principal_filter(request.principal_filter)
        .with_host_filter(request.host_filter)
        .with_operation(request.operation)
        .with_permission_type(request.permission_type);
    let mut response = DescribeAclsResponse::default();
    let listed = async {
        check_enabled(&call)?;
        let matches = matcher(&filter)?;
        for acl in call.send(ListAcls(matches)).await? {
            add_description(&mut response.resources, acl);
            pace().await;
        }
        Ok::<(), Refusal>(())
    };
    (response.error_code, response.error_message) = call.outcome(listed.await);
    response
}

/// ACLs come in the order of their resources.
fn add_description(resources: &mut Vec<DescribeAclsResource>, acl: Acl) {
    let (kind, pattern) = (resource_number(acl.resource), pattern_number(&acl));
    let described = AclDescription::default()
        .with_principal(text(format!("{USER}{}", acl.user)))
        .with_host(text(acl.host.to_string()))
        .with_operation(operation_number(acl.operation))
        .with_permission_type(effect_number(acl.effect));
    match resources.last_mut() {
        Some(last)
            if (last.resource_type, last.pattern_type) == (kind, pattern)
                && *last.resource_name == *acl.name =>
        {
            last.acls.push(described);
        }
        _ => resources.push(
            DescribeAclsResource::default()
                .with_resource_type(kind)
                .with_resource_name(text(&*acl.name))
                .with_pattern_type(pattern)
                .with_acls(vec![described]),
        ),
    }
}

/// As in Kafka, each ACL is made or refused by itself.
pub(super) async fn create(call: Call, request: CreateAclsRequest) -> CreateAclsResponse {
    let (mut acls, mut refusals) = (Vec::new(), Vec::new());
    for asked in &request.creations {
        refusals.push(read_acl(&call, asked).map(|acl| acls.push(acl)).err());
        pace().await;
    }
    let mut added = call.send(AddAcls(acls)).await.map(Vec::into_iter);
    let mut results = Vec::new();
    for refusal in refusals {
        let outcome = match (refusal, &mut added) {
            (Some(refusal), _) => Err(refusal),
            (None, Err(error)) => Err(error.clone().into()),
            (None, Ok(added)) => {
                let (_, result) = added.next().expect("each ACL has a result");
                result.map_err(|error| topic_change::refusal(&call, error))
            }
        };
        let mut result = AclCreationResult::default();
        (result.error_code, result.error_message) = call.outcome(outcome);
        results.push(result);
        pace().await;
    }
    CreateAclsResponse::default().with_results(results)
}

pub(super) async fn delete(call: Call, request: DeleteAclsRequest) -> DeleteAclsResponse {
    let mut results = Vec::new();
    for filter in &request.filters {
        let (mut result, mut removed) = (DeleteAclsFilterResult::default(), Vec::new());
        let sent = async {
            check_enabled(&call)?;
            let matches = matcher(filter)?;
            removed = call.send(RemoveAcls(matches)).await?;
            Ok::<(), Refusal>(())
        };
        (result.error_code, result.error_message) = call.outcome(sent.await);
        for (acl, outcome) in removed {
            let mut deleted = DeleteAclsMatchingAcl::default()
                .with_resource_type(resource_number(acl.resource))
                .with_resource_name(text(&*acl.name))
                .with_pattern_type(pattern_number(&acl))
                .with_principal(text(format!("{USER}{}", acl.user)))
                .with_host(text(acl.host.to_string()))
                .with_operation(operation_number(acl.operation))
                .with_permission_type(effect_number(acl.effect));
            (deleted.error_code, deleted.error_message) = call.outcome(outcome);
            result.matching_acls.push(deleted);
            pace().await;
        }
        results.push(result);
        pace().await;
    }
    DeleteAclsResponse::default().with_filter_results(results)
}
