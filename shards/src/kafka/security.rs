//! SASL and ACL requests, answered as by a Kafka broker that has neither turned on.

use kafka_protocol::messages::create_acls_response::AclCreationResult;
use kafka_protocol::messages::delete_acls_response::DeleteAclsFilterResult;
use kafka_protocol::messages::{
    CreateAclsRequest, CreateAclsResponse, DeleteAclsRequest, DeleteAclsResponse,
    DescribeAclsRequest, DescribeAclsResponse, SaslAuthenticateRequest, SaslAuthenticateResponse,
    SaslHandshakeRequest, SaslHandshakeResponse,
};

use super::Call;
use super::errors::Code;

const NO_SASL: &str = "this listener does not use SASL";
const NO_ACLS: &str = "this broker has no authorizer";

pub(super) async fn handshake(_: Call, _: SaslHandshakeRequest) -> SaslHandshakeResponse {
    SaslHandshakeResponse::default().with_error_code(Code::IllegalSaslState.code())
}

pub(super) async fn authenticate(_: Call, _: SaslAuthenticateRequest) -> SaslAuthenticateResponse {
    SaslAuthenticateResponse::default()
        .with_error_code(Code::IllegalSaslState.code())
        .with_error_message(Some(NO_SASL.into()))
}

pub(super) async fn describe_acls(_: Call, _: DescribeAclsRequest) -> DescribeAclsResponse {
    DescribeAclsResponse::default()
        .with_error_code(Code::SecurityDisabled.code())
        .with_error_message(Some(NO_ACLS.into()))
}

pub(super) async fn create_acls(_: Call, request: CreateAclsRequest) -> CreateAclsResponse {
    let result = AclCreationResult::default()
        .with_error_code(Code::SecurityDisabled.code())
        .with_error_message(Some(NO_ACLS.into()));
    CreateAclsResponse::default().with_results(vec![result; request.creations.len()])
}

pub(super) async fn delete_acls(_: Call, request: DeleteAclsRequest) -> DeleteAclsResponse {
    let result = DeleteAclsFilterResult::default()
        .with_error_code(Code::SecurityDisabled.code())
        .with_error_message(Some(NO_ACLS.into()));
    DeleteAclsResponse::default().with_filter_results(vec![result; request.filters.len()])
}
