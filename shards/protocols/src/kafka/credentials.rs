//! DescribeUserScramCredentials and AlterUserScramCredentials.
//!
//! The client salts and stretches a password itself, so no slow hashing is needed here.

use std::collections::BTreeMap;

use kafka_protocol::messages::alter_user_scram_credentials_request::ScramCredentialUpsertion;
use kafka_protocol::messages::alter_user_scram_credentials_response::AlterUserScramCredentialsResult;
use kafka_protocol::messages::describe_user_scram_credentials_response::{
    CredentialInfo, DescribeUserScramCredentialsResult,
};
use kafka_protocol::messages::{
    AlterUserScramCredentialsRequest, AlterUserScramCredentialsResponse,
    DescribeUserScramCredentialsRequest, DescribeUserScramCredentialsResponse,
};
use kafka_protocol::protocol::StrBytes;
use millrace_broker::api::{ListUsers, ListedUser, SetCredentials};
use millrace_runtime::pace;
use millrace_state::Error;
use millrace_state::access::{AccessError, Credential, Hash, USERS_MAX, check_user_name};

use super::call::Call;
use super::errors::{Code, Refusal};
use super::text::text;
use crate::security::{keys_of, salted_bytes};

/// Kafka's number for each.
const MECHANISMS: [(i8, Hash); 2] = [(1, Hash::Sha256), (2, Hash::Sha512)];
const ITERATIONS: std::ops::RangeInclusive<i32> = 4096..=16_384;
const SALT_BYTES_MAX: usize = 256;

type Credentials = Vec<(Hash, Option<Credential>)>;

pub(super) async fn describe(
    call: Call,
    request: DescribeUserScramCredentialsRequest,
) -> DescribeUserScramCredentialsResponse {
    let mut response = DescribeUserScramCredentialsResponse::default().with_error_message(None);
    let mut users = match call.send(ListUsers).await {
        Ok(users) => users,
        Err(error) => {
            (response.error_code, response.error_message) = call.failed(error).into_parts();
            return response;
        }
    };
    users.retain(|user| !user.credentials.is_empty());
    let mut asked = BTreeMap::<StrBytes, usize>::new();
    for user in request.users.unwrap_or_default() {
        *asked.entry(user.name).or_default() += 1;
        pace().await;
    }
    if asked.is_empty() {
        for user in &users {
            response
                .results
                .push(described(&call, text(user.name.to_string()), Ok(user)));
            pace().await;
        }
    }
    for (name, times) in asked {
        let found = match users.binary_search_by(|user| (*user.name).cmp(&*name)) {
            _ if times > 1 => Err(Refusal::new(
                Code::DuplicateResource,
                "the user is named twice",
            )),
            Ok(at) => Ok(&users[at]),
            Err(_) => Err(Refusal::new(
                Code::ResourceNotFound,
                "the user has no credentials",
            )),
        };
        response.results.push(described(&call, name, found));
        pace().await;
    }
    response
}

fn described(
    call: &Call,
    name: StrBytes,
    found: Result<&ListedUser, Refusal>,
) -> DescribeUserScramCredentialsResult {
    let mut result = DescribeUserScramCredentialsResult::default().with_user(name);
    for &(hash, iterations) in found.iter().flat_map(|user| &user.credentials) {
        let numbers = MECHANISMS.into_iter().filter(|(_, it)| *it == hash);
        result.credential_infos.extend(numbers.map(|(number, _)| {
            let info = CredentialInfo::default().with_mechanism(number);
            info.with_iterations(iterations as i32)
        }));
    }
    (result.error_code, result.error_message) = call.outcome(found);
    result
}

/// Each user's changes are made together or not at all, whatever becomes of the others'.
pub(super) async fn alter(
    call: Call,
    request: AlterUserScramCredentialsRequest,
) -> AlterUserScramCredentialsResponse {
    let deletions = request
        .deletions
        .iter()
        .map(|it| (&it.name, it.mechanism, None));
    let upsertions = request
        .upsertions
        .iter()
        .map(|it| (&it.name, it.mechanism, Some(it)));
    let mut changes = BTreeMap::<StrBytes, Result<Credentials, Refusal>>::new();
    for (name, mechanism, new) in deletions.chain(upsertions) {
        let change = changes.entry(name.clone()).or_insert(Ok(Vec::new()));
        if let Ok(credentials) = change
            && let Err(refusal) = add_change(credentials, name, mechanism, new)
        {
            *change = Err(refusal);
        }
        pace().await;
    }
    let is_too_wide = changes.len() > USERS_MAX;
    let mut response = AlterUserScramCredentialsResponse::default();
    for (name, change) in changes {
        let done = match change {
            _ if is_too_wide => Err(Error::limit_exceeded("users", USERS_MAX).into()),
            Ok(credentials) => set(&call, &name, credentials).await,
            Err(refusal) => Err(refusal),
        };
        let mut result = AlterUserScramCredentialsResult::default().with_user(name);
        (result.error_code, result.error_message) = call.outcome(done);
        response.results.push(result);
        pace().await;
    }
    response
}

async fn set(call: &Call, name: &str, credentials: Credentials) -> Result<(), Refusal> {
    let name = name.into();
    match call.send(SetCredentials { name, credentials }).await {
        Err(error @ Error::Access(AccessError::CredentialNotFound)) => {
            Err(Refusal::new(Code::ResourceNotFound, error.to_string()))
        }
        done => Ok(done?),
    }
}

fn add_change(
    credentials: &mut Credentials,
    name: &str,
    mechanism: i8,
    new: Option<&ScramCredentialUpsertion>,
) -> Result<(), Refusal> {
    check_user_name(name).map_err(|error| unacceptable(error.to_string()))?;
    let Some((_, hash)) = MECHANISMS.into_iter().find(|(it, _)| *it == mechanism) else {
        let message = "the mechanism is neither SCRAM-SHA-256 nor SCRAM-SHA-512";
        return Err(Refusal::new(Code::UnsupportedSaslMechanism, message));
    };
    if credentials.iter().any(|(it, _)| *it == hash) {
        let message = "the request changes one credential twice";
        return Err(Refusal::new(Code::DuplicateResource, message));
    }
    credentials.push((hash, new.map(|new| credential(hash, new)).transpose()?));
    Ok(())
}

fn credential(hash: Hash, new: &ScramCredentialUpsertion) -> Result<Credential, Refusal> {
    if !ITERATIONS.contains(&new.iterations) {
        let (least, most) = ITERATIONS.into_inner();
        return Err(unacceptable(format!(
            "iterations must be from {least} to {most}"
        )));
    }
    if !(1..=SALT_BYTES_MAX).contains(&new.salt.len()) {
        return Err(unacceptable(format!(
            "a salt is 1 to {SALT_BYTES_MAX} bytes"
        )));
    }
    if new.salted_password.len() != salted_bytes(hash) {
        let bytes = salted_bytes(hash);
        return Err(unacceptable(format!(
            "this mechanism's salted password is {bytes} bytes"
        )));
    }
    Ok(Credential {
        salt: new.salt.to_vec(),
        iterations: new.iterations as u32,
        keys: keys_of(hash, &new.salted_password),
    })
}

fn unacceptable(message: String) -> Refusal {
    Refusal::new(Code::UnacceptableCredential, message)
}
