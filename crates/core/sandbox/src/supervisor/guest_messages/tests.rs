//! Tests of what a supervisor does with a guest's messages, above all with those that an honest guest never sends.

use std::io::Read;
use std::os::unix::net::UnixStream;

use gabion_base::channel::Channel;
use gabion_base::{Error, Result};
use gabion_guest::protocol::{
    Census, Control, Exec, FIRST_JOB, FromGuest, OUTPUT_WINDOW, Report, Status, Stream, ToGuest, VERSION,
};
use gabion_jail::{Enforced, OverlayHandle, network};
use gabion_policy::Isolation;
use rustix::io::Errno;

use super::fixture::{LIMITS, MAX_FRAME, null_descriptors, received, with_lasting_sandbox, with_run};
use crate::limits::Resource;
use crate::messages::{Summary, SupervisorReply};
use crate::supervisor::pause::PauseState;
use crate::supervisor::sessions::JobId;
use crate::supervisor::shutdown::Interruption;

const MISSING_DESCRIPTOR: &str = "cannot understand the guest: a message came without its descriptor";
const OTHER_PROTOCOL: &str = "the guest speaks another protocol";
const PROTOCOL_VIOLATION: &str = "the guest does not keep to the protocol";

fn ready(overlays: Vec<OverlayHandle>) -> FromGuest {
    FromGuest::Ready { version: VERSION, enforced: Enforced { landlock: 3 }, overlays }
}

fn exited(job: JobId, status: Status) -> FromGuest {
    FromGuest::Exited { job, status, input_read: 0, orphans: 0 }
}

fn output(job: JobId, data: Vec<u8>) -> FromGuest {
    FromGuest::Report(job, Report::Output(Stream::Stdout, data))
}

fn census_of_tasks(tasks: u64) -> FromGuest {
    FromGuest::Census(Census { processes: tasks, tasks, ..Census::default() })
}

fn error_message(result: Result<()>) -> String {
    result.unwrap_err().message
}

/// Returns the summary that a client has been sent, which must be all that it has been sent.
fn only_summary(client: &mut Channel) -> Summary {
    let mut messages = received::<SupervisorReply>(client);
    assert_eq!(messages.len(), 1);
    let SupervisorReply::Finished(summary) = messages.remove(0) else { panic!("the message is no summary") };
    summary
}

#[test]
fn ready_hands_over_the_descriptors_and_tells_the_starter() {
    with_run(|mut fixture| {
        let overlays = vec![OverlayHandle::Top(0), OverlayHandle::Remount { is_writable: true }];
        fixture.send_with(&ready(overlays), null_descriptors(5)).unwrap();
        let supervisor = &fixture.supervisor;
        assert!(supervisor.guest.is_ready);
        assert!(supervisor.network.resolver.is_some() && supervisor.guest.shared_memory.is_some());
        assert!(matches!(&supervisor.guest.host_overlays[..], [overlay] if overlay.is_writable));
        let messages = received::<SupervisorReply>(&mut fixture.starter);
        assert!(matches!(&messages[..], [SupervisorReply::Started(started)] if started.landlock == 3));
    });
}

#[test]
fn ready_needs_no_descriptors_in_a_light_tier() {
    with_lasting_sandbox(Isolation::Simulated, |mut fixture| {
        fixture.send(ready(Vec::new())).unwrap();
        assert!(fixture.supervisor.guest.is_ready && fixture.supervisor.clients.listener().is_some());
        assert!(matches!(
            received::<SupervisorReply>(&mut fixture.starter)[..],
            [SupervisorReply::Started(_)]
        ));
    });
}

#[test]
fn ready_of_another_version_is_refused() {
    with_run(|mut fixture| {
        let enforced = Enforced { landlock: 3 };
        let message = FromGuest::Ready { version: VERSION + 1, enforced, overlays: Vec::new() };
        assert_eq!(error_message(fixture.send_with(&message, null_descriptors(3))), OTHER_PROTOCOL);
        assert!(!fixture.supervisor.guest.is_ready);
    });
}

#[test]
fn a_second_ready_is_refused_and_hands_over_nothing() {
    with_run(|mut fixture| {
        fixture.send_with(&ready(Vec::new()), null_descriptors(3)).unwrap();
        let again = ready(vec![OverlayHandle::Remount { is_writable: true }]);
        assert_eq!(error_message(fixture.send_with(&again, null_descriptors(4))), OTHER_PROTOCOL);
        assert!(fixture.supervisor.guest.host_overlays.is_empty());
        assert_eq!(received::<SupervisorReply>(&mut fixture.starter).len(), 1);
    });
}

#[test]
fn ready_with_too_few_descriptors_is_refused() {
    with_run(|mut fixture| {
        let result = fixture.send_with(&ready(Vec::new()), null_descriptors(2));
        assert_eq!(error_message(result), MISSING_DESCRIPTOR);
        assert!(!fixture.supervisor.guest.is_ready && fixture.supervisor.network.resolver.is_none());
        assert!(received::<SupervisorReply>(&mut fixture.starter).is_empty());
    });
}

#[test]
fn ready_with_more_overlays_than_a_byte_counts_is_refused() {
    with_run(|mut fixture| {
        // If the count of descriptors wrapped around, it would be the three that are sent.
        let result = fixture.send_with(&ready(vec![OverlayHandle::Top(0); 256]), null_descriptors(3));
        assert_eq!(error_message(result), MISSING_DESCRIPTOR);
    });
}

#[test]
fn sockets_that_are_announced_must_be_sent() {
    with_run(|mut fixture| {
        fixture.send(FromGuest::Connected { id: 1, succeeded: false }).unwrap();
        fixture.send(FromGuest::Sockets { id: 1, count: 0 }).unwrap();
        let connected = fixture.send(FromGuest::Connected { id: 1, succeeded: true });
        assert_eq!(error_message(connected), MISSING_DESCRIPTOR);
        let sockets = fixture.send_with(&FromGuest::Sockets { id: 1, count: u8::MAX }, null_descriptors(2));
        assert_eq!(error_message(sockets), MISSING_DESCRIPTOR);
    });
}

#[test]
fn sockets_that_nobody_waits_for_are_closed() {
    with_run(|mut fixture| {
        let for_gateway = FromGuest::Sockets { id: 7, count: 1 };
        let for_unknown_client = FromGuest::Sockets { id: u64::MAX, count: 1 };
        for message in [for_gateway, for_unknown_client, FromGuest::Connected { id: 7, succeeded: true }] {
            let (sent, mut peer) = UnixStream::pair().unwrap();
            peer.set_nonblocking(true).unwrap();
            fixture.send_with(&message, vec![sent.into()]).unwrap();
            assert_eq!(peer.read(&mut [0]).unwrap(), 0);
        }
        assert!(received::<SupervisorReply>(&mut fixture.starter).is_empty());
    });
}

#[test]
fn messages_about_unknown_jobs_are_ignored() {
    with_lasting_sandbox(Isolation::Process, |mut fixture| {
        let (known, mut client) = fixture.add_attached_job();
        // A lasting sandbox has no first job.
        for job in [FIRST_JOB, known + 1, JobId::MAX] {
            for message in [
                FromGuest::Started { job, pid: 2 },
                output(job, b"text".to_vec()),
                FromGuest::Report(job, Report::InputTaken),
                FromGuest::Failed { job, code: 127, error: Error::new("failed") },
                FromGuest::Refused { job, error: Error::new("refused") },
                exited(job, Status::Exited(0)),
                FromGuest::Spent { job },
            ] {
                fixture.send(message).unwrap();
            }
        }
        assert!(!fixture.supervisor.is_over());
        assert_eq!(fixture.supervisor.sessions.count(), 1);
        assert!(fixture.session(known).is_running());
        assert!(received::<SupervisorReply>(&mut client).is_empty());
        assert!(received::<ToGuest>(&mut fixture.guest).is_empty());
        assert!(fixture.logged_types().is_empty());
    });
}

#[test]
fn the_output_and_exit_of_a_job_reach_its_client_and_the_log() {
    with_lasting_sandbox(Isolation::Process, |mut fixture| {
        let (job, mut client) = fixture.add_attached_job();
        let (_, mut other_client) = fixture.add_attached_job();
        fixture.send(FromGuest::Started { job, pid: 2 }).unwrap();
        fixture.send(output(job, b"text".to_vec())).unwrap();
        let messages = received::<SupervisorReply>(&mut client);
        assert!(
            matches!(&messages[..], [SupervisorReply::Report(Report::Output(Stream::Stdout, data))] if data == b"text")
        );
        fixture.send(exited(job, Status::Exited(3))).unwrap();
        assert_eq!(only_summary(&mut client).code, 3);
        fixture.send(FromGuest::Spent { job }).unwrap();
        assert!(fixture.supervisor.sessions.get(job).is_none());
        assert!(received::<SupervisorReply>(&mut other_client).is_empty());
        assert_eq!(fixture.logged_types(), ["output", "exit"]);
    });
}

#[test]
fn only_the_first_exit_of_a_job_counts() {
    with_lasting_sandbox(Isolation::Process, |mut fixture| {
        let (job, mut client) = fixture.add_attached_job();
        fixture.send(exited(job, Status::Exited(3))).unwrap();
        fixture.send(exited(job, Status::Exited(0))).unwrap();
        fixture.send(FromGuest::Refused { job, error: Error::new("refused") }).unwrap();
        let summary = only_summary(&mut client);
        assert_eq!((summary.code, summary.error), (3, None));
        assert_eq!(fixture.logged_types(), ["exit"]);
    });
}

#[test]
fn the_first_job_cannot_be_changed_after_its_exit() {
    with_run(|mut fixture| {
        let job = FIRST_JOB;
        fixture.send(FromGuest::Started { job, pid: 2 }).unwrap();
        assert!(!fixture.supervisor.is_over());
        fixture.send(exited(job, Status::Exited(3))).unwrap();
        fixture.send(FromGuest::Started { job, pid: 9 }).unwrap();
        fixture.send(FromGuest::Failed { job, code: 127, error: Error::new("failed") }).unwrap();
        fixture
            .send(FromGuest::Exited { job, status: Status::Exited(0), input_read: 5, orphans: 5 })
            .unwrap();
        assert!(fixture.supervisor.is_over());
        assert_eq!(fixture.supervisor.activity.orphans, 0);
        let session = fixture.session(job);
        assert_eq!((session.pid, session.input_read), (2, Some(0)));
        let outcome = session.take_outcome();
        assert_eq!((outcome.code, outcome.error), (3, None));
    });
}

#[test]
fn a_first_job_that_fails_before_it_has_a_process_ends_the_run() {
    with_run(|mut fixture| {
        fixture.send(FromGuest::Failed { job: FIRST_JOB, code: 127, error: Error::new("failed") }).unwrap();
        assert!(fixture.supervisor.is_over());
        assert_eq!(fixture.session(FIRST_JOB).take_outcome().code, 127);
    });
}

#[test]
fn a_refused_job_fails_with_125_and_is_forgotten() {
    with_lasting_sandbox(Isolation::Process, |mut fixture| {
        let (job, mut client) = fixture.add_attached_job();
        fixture.send(FromGuest::Refused { job, error: Error::new("refused") }).unwrap();
        let summary = only_summary(&mut client);
        assert_eq!((summary.code, summary.error), (125, Some(Error::new("refused"))));
        assert_eq!(fixture.supervisor.sessions.count(), 0);
    });
}

#[test]
fn a_job_that_is_spent_before_its_exit_still_gets_its_summary() {
    with_lasting_sandbox(Isolation::Process, |mut fixture| {
        let (job, mut client) = fixture.add_attached_job();
        fixture.send(FromGuest::Spent { job }).unwrap();
        fixture.send(FromGuest::Spent { job }).unwrap();
        assert!(fixture.supervisor.sessions.any_alive());
        fixture.send(exited(job, Status::Exited(0))).unwrap();
        assert_eq!(only_summary(&mut client).code, 0);
        assert!(!fixture.supervisor.sessions.any_alive());
    });
}

#[test]
fn output_after_an_exit_is_logged_and_acknowledged_but_not_kept() {
    with_lasting_sandbox(Isolation::Process, |mut fixture| {
        let (job, mut client) = fixture.add_attached_job();
        fixture.send(exited(job, Status::Exited(0))).unwrap();
        fixture.send(output(job, b"late".to_vec())).unwrap();
        assert_eq!(only_summary(&mut client).code, 0);
        let answers = received::<ToGuest>(&mut fixture.guest);
        assert!(
            matches!(answers[..], [ToGuest::Control(id, Control::Written(Stream::Stdout, 4))] if id == job)
        );
        assert!(fixture.session(job).missed_output.take().is_empty());
        assert_eq!(fixture.logged_types(), ["exit", "output"]);
    });
}

#[test]
fn a_program_that_is_reported_before_ready_is_still_logged() {
    with_run(|mut fixture| {
        let exec = Exec {
            pid: 2,
            parent: 1,
            program: "/bin/true".into(),
            argv: Vec::new(),
            truncated: false,
            directory: "/".into(),
        };
        fixture.send(FromGuest::Exec(exec)).unwrap();
        assert!(!fixture.supervisor.guest.is_ready);
        assert_eq!(fixture.logged_types(), ["exec"]);
    });
}

#[test]
fn answers_to_nothing_are_ignored() {
    with_run(|mut fixture| {
        fixture.send(FromGuest::Paused(true)).unwrap();
        fixture.send(FromGuest::Paused(false)).unwrap();
        fixture.send(FromGuest::Saved(Ok(()))).unwrap();
        fixture.send(FromGuest::Saved(Err(Error::new("failed")))).unwrap();
        assert_eq!(fixture.supervisor.pause.state, PauseState::Running);
        assert!(!fixture.supervisor.storage.record.paused && !fixture.supervisor.is_over());
        assert!(received::<SupervisorReply>(&mut fixture.starter).is_empty());
        assert!(received::<ToGuest>(&mut fixture.guest).is_empty());
    });
}

#[test]
fn a_guest_that_breaks_or_goes_is_an_error() {
    with_run(|mut fixture| {
        fixture.send_with(&ready(Vec::new()), null_descriptors(3)).unwrap();
        assert_eq!(error_message(fixture.send(FromGuest::Broken(Error::new("broken")))), "broken");
        drop(fixture.guest);
        assert!(!fixture.supervisor.read_guest().unwrap());
        assert_eq!(
            error_message(fixture.supervisor.handle_lost_guest()),
            "the sandbox's first process was killed"
        );
    });
}

#[test]
fn a_message_of_an_unknown_kind_is_refused() {
    with_run(|mut fixture| {
        let message = error_message(fixture.send_with(&99_u32, Vec::new()));
        assert!(message.starts_with("cannot understand the guest: "), "{message}");
    });
}

#[test]
fn an_oversized_frame_is_refused() {
    with_run(|mut fixture| {
        let message = error_message(fixture.send(output(FIRST_JOB, vec![b'x'; MAX_FRAME])));
        assert!(message.starts_with("cannot understand the guest: a frame of "), "{message}");
        assert!(fixture.logged_types().is_empty());
    });
}

#[test]
fn a_host_that_is_no_name_is_refused() {
    with_run(|mut fixture| {
        for host in [String::new(), "two words.test".to_owned(), format!("{}.test", "a".repeat(300))] {
            let result = fixture.send(FromGuest::Dial { id: 1, pid: 2, host, port: 443 });
            assert_eq!(error_message(result), PROTOCOL_VIOLATION);
        }
    });
}

#[test]
fn a_dns_packet_that_is_no_question_gets_no_answer() {
    with_run(|mut fixture| {
        for packet in [Vec::new(), vec![0xff; 100_000]] {
            fixture.send(FromGuest::Question(network::RESOLVER.into(), packet)).unwrap();
        }
        assert!(received::<ToGuest>(&mut fixture.guest).is_empty());
    });
}

#[test]
fn the_highest_signal_does_not_overflow_the_exit_status() {
    with_lasting_sandbox(Isolation::Process, |mut fixture| {
        let (job, mut client) = fixture.add_attached_job();
        fixture.send(exited(job, Status::Signalled(u8::MAX))).unwrap();
        let summary = only_summary(&mut client);
        assert_eq!((summary.code, summary.signal), (u8::MAX, Some(u8::MAX)));
    });
}

#[test]
fn an_allocation_past_the_disk_limit_is_refused_and_logged_once() {
    with_run(|mut fixture| {
        for (id, bytes) in [(1, u64::MAX), (2, LIMITS.disk), (3, 4096)] {
            fixture.send(FromGuest::Allocate { id, bytes }).unwrap();
        }
        let mut verdicts = Vec::new();
        for answer in received::<ToGuest>(&mut fixture.guest) {
            let ToGuest::Verdict { id, refusal } = answer else { panic!("{answer:?} is no verdict") };
            verdicts.push((id, refusal));
        }
        let no_space = Some(Errno::NOSPC.raw_os_error());
        assert_eq!(verdicts, [(1, no_space), (2, no_space), (3, None)]);
        assert!(!fixture.supervisor.is_over());
        assert_eq!(fixture.logged_types(), ["limit"]);
    });
}

#[test]
fn a_census_is_ignored_in_the_process_tier() {
    with_lasting_sandbox(Isolation::Process, |mut fixture| {
        fixture.send(census_of_tasks(u64::MAX)).unwrap();
        assert_eq!(fixture.supervisor.guest.census, Census::default());
        assert!(fixture.supervisor.resources.hits.is_empty());
    });
}

#[test]
fn a_census_at_the_limit_is_noted_and_one_past_it_stops_the_sandbox() {
    with_lasting_sandbox(Isolation::Gvisor, |mut fixture| {
        fixture.send(census_of_tasks(LIMITS.pids - 2)).unwrap();
        assert!(!fixture.supervisor.resources.has_hit(Resource::Pids));
        fixture.send(census_of_tasks(LIMITS.pids + 2)).unwrap();
        assert!(fixture.supervisor.resources.has_hit(Resource::Pids) && !fixture.supervisor.is_over());
        fixture.send(census_of_tasks(LIMITS.pids + 3)).unwrap();
        assert!(matches!(
            fixture.supervisor.shutdown.interruption,
            Some(Interruption::Limit(Resource::Pids))
        ));
    });
}

#[test]
fn only_a_window_of_unseen_output_is_kept() {
    with_lasting_sandbox(Isolation::Process, |mut fixture| {
        let job = fixture.add_detached_job();
        for byte in *b"abc" {
            fixture.send(output(job, vec![byte; OUTPUT_WINDOW / 2])).unwrap();
        }
        let kept: Vec<u8> =
            fixture.session(job).missed_output.take().iter().map(|(_, data)| data[0]).collect();
        assert_eq!(kept, b"bc");
        fixture.send(output(job, vec![b'd'; OUTPUT_WINDOW + 1])).unwrap();
        assert!(fixture.session(job).missed_output.take().is_empty());
    });
}

#[test]
fn only_the_newest_unclaimed_summaries_are_kept() {
    with_lasting_sandbox(Isolation::Process, |mut fixture| {
        for _ in 0..40 {
            let job = fixture.add_detached_job();
            fixture.send(exited(job, Status::Exited(0))).unwrap();
            fixture.send(FromGuest::Spent { job }).unwrap();
        }
        let listed: Vec<JobId> =
            fixture.supervisor.sessions.describe_all().iter().map(|job| job.id).collect();
        assert_eq!(listed, (9..=40).collect::<Vec<JobId>>());
        assert_eq!(fixture.supervisor.sessions.count(), 32);
    });
}

#[test]
fn output_far_beyond_the_window_is_refused() {
    with_run(|mut fixture| {
        // The starter reads nothing, so all but what its socket holds stays in the supervisor.
        for mebibytes in 1..=32 {
            if let Err(error) = fixture.send(output(FIRST_JOB, vec![b'x'; 1 << 20])) {
                assert_eq!(error.message, PROTOCOL_VIOLATION);
                assert!(mebibytes >= 8);
                return;
            }
        }
        panic!("the backlog has no bound");
    });
}
