// Every request that is served, for a macro of whoever includes this.
try_each!(
    ProduceRequest FetchRequest ListOffsetsRequest MetadataRequest OffsetCommitRequest
    OffsetFetchRequest FindCoordinatorRequest JoinGroupRequest HeartbeatRequest
    LeaveGroupRequest SyncGroupRequest DescribeGroupsRequest ListGroupsRequest
    DescribeUserScramCredentialsRequest AlterUserScramCredentialsRequest
    SaslHandshakeRequest ApiVersionsRequest CreateTopicsRequest DeleteTopicsRequest
    DeleteRecordsRequest InitProducerIdRequest OffsetForLeaderEpochRequest DescribeAclsRequest
    CreateAclsRequest DeleteAclsRequest DescribeConfigsRequest AlterConfigsRequest
    DescribeLogDirsRequest SaslAuthenticateRequest CreatePartitionsRequest DeleteGroupsRequest
    IncrementalAlterConfigsRequest OffsetDeleteRequest DescribeClusterRequest
    DescribeClientQuotasRequest AlterClientQuotasRequest
    DescribeProducersRequest AddPartitionsToTxnRequest AddOffsetsToTxnRequest EndTxnRequest
    WriteTxnMarkersRequest TxnOffsetCommitRequest DescribeTransactionsRequest
    ListTransactionsRequest
)
