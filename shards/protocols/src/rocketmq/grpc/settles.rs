//! What a consumer does with its messages. A receipt names its group and topic, and is authorized by them.

use millrace_model::queue::{INVISIBLE_MS_MAX, INVISIBLE_MS_MIN, QUEUE_BATCH_MAX};
use millrace_model::receipt::Receipt;
use millrace_state::Error;
use millrace_state::queues::QueueError;
use millrace_wire::rocketmq::grpc::{
    AckMessageRequest, AckMessageResponse, AckMessageResultEntry, ChangeInvisibleDurationRequest,
    ChangeInvisibleDurationResponse, Code, ForwardMessageToDeadLetterQueueRequest, Status, Time,
};

use super::call::{Answer, Call};
use super::status::{Failure, is_refused_receipt, of_error, overall};
use crate::rocketmq::queues;

fn parse(handle: &str) -> Result<Receipt, Status> {
    (handle.parse()).map_err(|error| Status::new(Code::InvalidReceiptHandle, error))
}

/// Stops renewing a receipt that `result` shows to be of no more use.
fn note<T>(call: &Call, receipt: &Receipt, result: &Result<T, Error>) {
    if result.as_ref().err().is_none_or(is_refused_receipt) {
        call.client.renewals.remove(receipt);
    }
}

pub(super) async fn ack(call: &Call, request: AckMessageRequest) -> Result<Answer, Failure> {
    if !(1..=QUEUE_BATCH_MAX as usize).contains(&request.entries.len()) {
        let text = format!("an ack has 1 to {QUEUE_BATCH_MAX} entries");
        return Err(Status::new(Code::BadRequest, text).into());
    }
    let parsed = Vec::from_iter(request.entries.iter().map(|it| parse(&it.receipt_handle)));
    let receipts = parsed.iter().flatten().copied().collect();
    let mut results = queues::ack(&call.caller, receipts).await?.into_iter();
    let mut status = |receipt: Receipt| {
        let result = results.next().expect("each receipt has a result");
        note(call, &receipt, &result);
        result.map_or_else(of_error, |()| Status::ok())
    };
    let entries = request.entries.into_iter().zip(parsed);
    let entries = Vec::from_iter(entries.map(|(entry, parsed)| AckMessageResultEntry {
        message_id: entry.message_id,
        receipt_handle: entry.receipt_handle,
        status: Some(parsed.map_or_else(|refused| refused, &mut status)),
    }));
    let reply = AckMessageResponse {
        status: Some(overall(entries.iter().flat_map(|entry| &entry.status))),
        entries,
    };
    Ok(Answer::new(&reply, &reply.status))
}

pub(super) async fn change_invisible(
    call: &Call,
    request: ChangeInvisibleDurationRequest,
) -> Result<Answer, Failure> {
    let changed = async {
        let receipt = parse(&request.receipt_handle)?;
        let invisible_ms = match request.invisible_duration.as_ref().map_or(0, Time::ms) {
            0 => 0,
            // A push consumer would repeat a refused one for ever, and Node.js asks for so little.
            ms @ 1.. if ms <= INVISIBLE_MS_MAX.into() => INVISIBLE_MS_MIN.max(ms as u32),
            _ => {
                let text = "the invisible duration is from 0 to 12 h";
                return Err(Status::new(Code::IllegalInvisibleTime, text));
            }
        };
        let result = queues::change_invisible(&call.caller, receipt, invisible_ms).await;
        note(call, &receipt, &result);
        result.map_err(of_error)
    };
    let (status, receipt_handle) = match changed.await {
        Ok(receipt) => (Status::ok(), receipt.to_string()),
        // Java's client takes the reply's handle before it looks at the status.
        Err(status) => (status, request.receipt_handle),
    };
    let reply = ChangeInvisibleDurationResponse {
        status: Some(status),
        receipt_handle,
    };
    Ok(Answer::new(&reply, &reply.status))
}

pub(super) async fn dead_letter(
    call: &Call,
    request: ForwardMessageToDeadLetterQueueRequest,
) -> Result<Answer, Failure> {
    let receipt = parse(&request.receipt_handle)?;
    let result = queues::dead_now(&call.caller, receipt).await;
    note(call, &receipt, &result);
    match result {
        // The SDKs repeat a failure for ever, and consume nothing behind it. The message is no longer
        // theirs: it is dead already, or comes again.
        Ok(()) | Err(Error::Queue(QueueError::StaleReceipt(_))) => Answer::ok(),
        Err(error) => Err(error.into()),
    }
}
