//! DescribeAcls, CreateAcls and DeleteAcls. An ACL is a view of one rule of a topic's policy, or of
//! one of a user's permissions. One that is neither is refused.

use std::collections::BTreeMap;
use std::sync::Arc;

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
use millrace_broker::api::{ChangeUser, ListTopics, ListUsers, UserAction};
use millrace_model::Permission;
use millrace_runtime::{collect_paced, pace};
use millrace_state::Operation;
use millrace_state::access::{Rule, check_user_name};
use millrace_state::topics::TopicChange;

use super::call::Call;
use super::errors::{Code, Refusal};
use super::text::text;
use super::topic_change;

/// In the replies to one request.
const ACLS_MAX: usize = 65_536;

/// An ACL that was found, until it is encoded.
const ACL_BYTES: usize = 400;
/// In a filter, for each of the four kinds of number below.
const ANY: i8 = 1;
const TOPIC: i8 = 2;
const GROUP: i8 = 3;
const CLUSTER: i8 = 4;
const TRANSACTIONAL_ID: i8 = 5;
const MATCH: i8 = 2;
const LITERAL: i8 = 3;
const ALL: i8 = 2;
const READ: i8 = 3;
const WRITE: i8 = 4;
const CREATE: i8 = 5;
const DESCRIBE: i8 = 8;
const IDEMPOTENT_WRITE: i8 = 12;
const DENY: i8 = 2;
const ALLOW: i8 = 3;

/// The resource and operation that stand for each permission.
const PERMISSIONS: [(Permission, i8, &str, i8); 5] = [
    (Permission::Admin, CLUSTER, "kafka-cluster", ALL),
    (Permission::TopicRead, TOPIC, "*", READ),
    (Permission::TopicWrite, TOPIC, "*", WRITE),
    (Permission::Group, GROUP, "*", READ),
    (Permission::Transaction, TRANSACTIONAL_ID, "*", WRITE),
];
const OPERATIONS: [(Operation, i8); 2] = [(Operation::Read, READ), (Operation::Write, WRITE)];

enum Policy {
    Rule(String, Rule),
    Permission(Arc<str>, Permission),
}

/// Its pattern is literal, and its host `*`.
struct Acl {
    resource_type: i8,
    resource: StrBytes,
    principal: StrBytes,
    operation: i8,
    effect: i8,
}

impl Policy {
    fn acl(&self) -> Acl {
        let number = |wanted: &Operation| {
            if *wanted == Operation::Read {
                READ
            } else {
                WRITE
            }
        };
        let (resource_type, resource, name, operation, effect) = match self {
            Self::Rule(topic, Rule::Allow(it, name)) => {
                (TOPIC, &**topic, &**name, number(it), ALLOW)
            }
            Self::Rule(topic, Rule::DenyAll(it)) => (TOPIC, &**topic, "*", number(it), DENY),
            Self::Permission(name, permission) => {
                let row = PERMISSIONS.into_iter().find(|row| row.0 == *permission);
                let (_, kind, resource, operation) = row.expect("it can be granted");
                (kind, resource, &**name, operation, ALLOW)
            }
        };
        Acl {
            resource_type,
            resource: text(resource),
            principal: text(format!("User:{name}")),
            operation,
            effect,
        }
    }

    async fn set(self, call: &Call, holds: bool) -> Result<(), Refusal> {
        match self {
            Self::Rule(topic, rule) => {
                let change = TopicChange::Access { rule, holds };
                topic_change::change(call, &topic, change, false)
                    .await
                    .map(drop)
            }
            Self::Permission(name, permission) => {
                let action = UserAction::SetPermission {
                    permission,
                    is_granted: holds,
                };
                Ok(call.send(ChangeUser { name, action }).await?)
            }
        }
    }
}

fn check_enabled(call: &Call) -> Result<(), Refusal> {
    match call.session.caller.has_authentication() {
        true => Ok(()),
        false => Err(Refusal::new(
            Code::SecurityDisabled,
            "this broker has no users",
        )),
    }
}

fn matches(filter: &DeleteAclsFilter, acl: &Acl) -> bool {
    let number = |wanted, actual| wanted == ANY || wanted == actual;
    let name =
        |wanted: &Option<StrBytes>, actual: &str| wanted.as_ref().is_none_or(|it| **it == *actual);
    let pattern = filter.pattern_type_filter;
    number(filter.resource_type_filter, acl.resource_type)
        && matches!(pattern, ANY | MATCH | LITERAL)
        && (name(&filter.resource_name_filter, &acl.resource)
            || (pattern == MATCH && &*acl.resource == "*"))
        && name(&filter.principal_filter, &acl.principal)
        && name(&filter.host_filter, "*")
        && number(filter.operation, acl.operation)
        && number(filter.permission_type, acl.effect)
}

/// The ACLs that pass `filter`. They count against `count_left`.
async fn find(
    call: &Call,
    filter: &DeleteAclsFilter,
    count_left: &mut usize,
) -> Result<Vec<Policy>, Refusal> {
    check_enabled(call)?;
    let caller = &call.session.caller;
    let mut found = Vec::new();
    let keep = async |found: &mut Vec<Policy>, policy: Policy| {
        if matches(filter, &policy.acl()) {
            found.push(policy);
            caller.reserve(ACL_BYTES).await;
        }
        pace().await;
    };
    for user in caller.send(ListUsers).await? {
        for permission in user.permissions.iter() {
            keep(
                &mut found,
                Policy::Permission(user.name.clone(), permission),
            )
            .await;
        }
    }
    for topic in caller.send(ListTopics).await? {
        for rule in topic.settings.access_rules() {
            keep(&mut found, Policy::Rule(topic.name.clone(), rule)).await;
        }
        if found.len() > *count_left {
            break;
        }
        pace().await;
    }
    let too_many = || {
        Refusal::new(
            Code::PolicyViolation,
            format!("more than {ACLS_MAX} ACLs match; narrow the filter"),
        )
    };
    *count_left = count_left.checked_sub(found.len()).ok_or_else(too_many)?;
    Ok(found)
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
    let (mut response, mut found) = (DescribeAclsResponse::default(), Vec::new());
    (response.error_code, response.error_message) = call.outcome(
        find(&call, &filter, &mut { ACLS_MAX })
            .await
            .map(|it| found = it),
    );
    let mut by_resource = BTreeMap::<_, Vec<AclDescription>>::new();
    for acl in found.into_iter().map(|policy| policy.acl()) {
        let described = AclDescription::default()
            .with_principal(acl.principal)
            .with_host("*".into())
            .with_operation(acl.operation)
            .with_permission_type(acl.effect);
        let alike = by_resource.entry((acl.resource_type, acl.resource));
        alike
            .or_insert_with(|| Vec::with_capacity(1))
            .push(described);
        pace().await;
    }
    let resource = |((kind, name), acls)| {
        DescribeAclsResource::default()
            .with_resource_type(kind)
            .with_resource_name(name)
            .with_acls(acls)
    };
    response.resources = collect_paced(by_resource.into_iter().map(resource)).await;
    response
}

/// The rules and permissions that `asked` stands for. `all` is the whole request.
fn interpret(asked: &AclCreation, all: &[AclCreation]) -> Result<Vec<Policy>, Refusal> {
    let invalid = |reason: &'static str| Refusal::new(Code::InvalidRequest, reason);
    let name = asked.principal.strip_prefix("User:");
    let name = name.filter(|name| *name == "*" || check_user_name(name).is_ok());
    let name = name.ok_or_else(|| invalid("a principal is User:NAME or User:*"))?;
    if asked.resource_pattern_type != LITERAL || &*asked.host != "*" {
        return Err(invalid("an ACL has a literal pattern and the host *"));
    }
    let (kind, resource) = (asked.resource_type, &*asked.resource_name);
    let covers = |operation| asked.operation == ALL || asked.operation == operation;
    let operations = OPERATIONS.into_iter().filter(|it| covers(it.1));
    let of_topic = |rule| Policy::Rule(resource.chars().take(256).collect(), rule);
    let policies: Vec<Policy> = match (kind == TOPIC && resource != "*", asked.permission_type) {
        (true, ALLOW) => operations
            .map(|it| of_topic(Rule::Allow(it.0, name.into())))
            .collect(),
        (true, DENY) if name == "*" && asked.operation != ALL => {
            operations.map(|it| of_topic(Rule::DenyAll(it.0))).collect()
        }
        (false, ALLOW) => (PERMISSIONS.into_iter())
            .filter(|row| (row.1, row.2) == (kind, resource) && covers(row.3))
            .map(|row| Policy::Permission(name.into(), row.0))
            .collect(),
        _ => Vec::new(),
    };
    // Kafka's tool sends these along with a read or a write, which here needs nothing more.
    let is_implied = matches!(asked.operation, CREATE | DESCRIBE | IDEMPOTENT_WRITE)
        && asked.permission_type == ALLOW
        && all.iter().take(ACLS_MAX / 256).any(|other| {
            other.principal == asked.principal && matches!(other.operation, READ | WRITE)
        });
    match policies.is_empty() && !is_implied {
        true => Err(invalid(
            "an ACL allows Read or Write on a topic, Read on group *, Write on transactional id *, \
             or All on the cluster; or denies Read or Write on a topic to User:*",
        )),
        false => Ok(policies),
    }
}

pub(super) async fn create(call: Call, request: CreateAclsRequest) -> CreateAclsResponse {
    let mut results = Vec::new();
    for asked in &request.creations {
        pace().await;
        let created = async {
            check_enabled(&call)?;
            for policy in interpret(asked, &request.creations)? {
                policy.set(&call, true).await?;
            }
            Ok::<(), Refusal>(())
        };
        let mut result = AclCreationResult::default();
        (result.error_code, result.error_message) = call.outcome(created.await);
        results.push(result);
    }
    CreateAclsResponse::default().with_results(results)
}

pub(super) async fn delete(call: Call, request: DeleteAclsRequest) -> DeleteAclsResponse {
    let (mut results, mut count_left) = (Vec::new(), ACLS_MAX);
    for filter in &request.filters {
        pace().await;
        let (mut result, mut found) = (DeleteAclsFilterResult::default(), Vec::new());
        (result.error_code, result.error_message) = call.outcome(
            find(&call, filter, &mut count_left)
                .await
                .map(|it| found = it),
        );
        for policy in found {
            pace().await;
            let acl = policy.acl();
            let mut deleted = DeleteAclsMatchingAcl::default()
                .with_resource_type(acl.resource_type)
                .with_resource_name(acl.resource)
                .with_principal(acl.principal)
                .with_host("*".into())
                .with_operation(acl.operation)
                .with_permission_type(acl.effect);
            (deleted.error_code, deleted.error_message) =
                call.outcome(policy.set(&call, false).await);
            result.matching_acls.push(deleted);
        }
        results.push(result);
    }
    DeleteAclsResponse::default().with_filter_results(results)
}
