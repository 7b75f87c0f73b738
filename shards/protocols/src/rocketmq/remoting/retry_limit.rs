//! Keeps Java's push consumer from dropping messages.
//!
//! It has a `maxReconsumeTimes` that no POP tells of. It acknowledges, unseen, a message whose count
//! is above that. It also acknowledges one that fails at that count, if it is four hours old. So
//! before a retry is delivered, the client is asked for its limit.

use std::time::Duration;

use futures_lite::future::or;
use millrace_wire::rocketmq::{Command, code};

use super::call::Call;
use super::members;
use super::state::State;

const GET_RUNNING_INFO: i32 = 307;
/// The messages' leases run meanwhile.
const PATIENCE: Duration = Duration::from_secs(1);
/// The client's limit if the application sets none.
const CLIENTS_DEFAULT: i32 = 16;
/// An hour short of the client's four, for the lease and for the clocks' skew.
const OLD_MS: i64 = 3 * 3_600_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum RetryLimit {
    /// It is no push consumer.
    #[default]
    None,
    /// The application set none, so the group's attempts decide.
    Default,
    Set(i32),
    /// It did not answer.
    Unknown,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Deliver {
        reconsume_times: i32,
    },
    /// It has had the retries that the application allows.
    Dead,
}

impl RetryLimit {
    /// What to do with a message of this age, which has been delivered `count` times.
    pub fn judge(self, count: i32, age_ms: i64) -> Verdict {
        let shown_max = match self {
            Self::Set(limit) if count > limit => return Verdict::Dead,
            Self::None => count,
            Self::Unknown => 0,
            Self::Default => CLIENTS_DEFAULT - i32::from(age_ms >= OLD_MS),
            Self::Set(limit) => limit - i32::from(age_ms >= OLD_MS),
        };
        let reconsume_times = count.min(shown_max.max(0));
        Verdict::Deliver { reconsume_times }
    }

    /// The answer is JSON but for its maps of queues, so it cannot be parsed as that.
    fn of(answer: &Command) -> Self {
        if answer.code != code::SUCCESS {
            return Self::None;
        }
        let text = String::from_utf8_lossy(&answer.body);
        let Some((_, rest)) = text.split_once("\"maxReconsumeTimes\":") else {
            return Self::Unknown;
        };
        let value = rest.split([',', '}']).next().unwrap_or_default();
        match value.trim_matches([' ', '"']).parse() {
            Ok(-1) => Self::Default,
            Ok(limit @ 0..) => Self::Set(limit),
            _ => Self::Unknown,
        }
    }
}

pub(super) async fn ask(call: &Call, group: &str) -> RetryLimit {
    if call.request.language != "JAVA" {
        return RetryLimit::None;
    }
    let host = call.caller.host();
    let opaque = host.random() as i32;
    let answer = call.session.state::<State>().questions.open(opaque);
    let question = Command::request(GET_RUNNING_INFO)
        .with("consumerGroup", group)
        .with("clientId", members::own_id(call, group).unwrap_or_default())
        .with("jstackEnable", false);
    let frame = Command { opaque, ..question }.encode();
    if call.session.pusher().push(frame).is_err() {
        return RetryLimit::Unknown;
    }
    let silence = async {
        host.sleep(PATIENCE).await;
        None
    };
    let answered = or(async { answer.recv().await.ok() }, silence).await;
    answered.map_or(RetryLimit::Unknown, |answer| RetryLimit::of(&answer))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_client_never_gets_a_count_at_which_it_would_drop_a_message() {
        let limits =
            (1..20).flat_map(|own| [RetryLimit::Set(own), RetryLimit::Unknown].map(|it| (it, own)));
        for (limit, own) in limits.chain([(RetryLimit::Default, 16)]) {
            for count in 0..30 {
                for age_ms in [0, 4 * 3_600_000] {
                    match limit.judge(count, age_ms) {
                        Verdict::Dead => assert!(count > own),
                        Verdict::Deliver { reconsume_times } => {
                            assert!(reconsume_times < own || reconsume_times == own && age_ms == 0);
                        }
                    }
                }
            }
        }
    }
}
