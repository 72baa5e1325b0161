use std::io::Read;

use rustix::process::Signal;

use crate::support::*;

#[test]
fn streams_stay_apart_and_keep_their_order_when_joined() {
    let world = World::new();
    let outcome = world.run("-q", "echo out; echo err > /dev/stderr; test -p /dev/stdout");
    assert_eq!((outcome.code, outcome.stdout.as_str(), outcome.stderr.as_str()), (0, "out\n", "err\n"));
    let joined =
        world.host("$GABION run -q -- sh -c 'for i in $(seq 100); do echo o; echo e >&2; done' 2>&1").ok();
    assert_eq!(joined, "o\ne\n".repeat(100));
}

#[test]
fn binary_data_passes_both_ways() {
    let world = World::new();
    world
        .host("head -c 5000000 /dev/urandom > ~/data; cat ~/data | $GABION run -q -- cat | cmp - ~/data")
        .ok();
    world.host("$GABION run -q -- cat < ~/data > ~/copy; cmp ~/data ~/copy").ok();
    assert_eq!(world.host("$GABION run -q -- wc -c <&-").ok(), "0\n");
}

#[test]
fn a_reader_that_leaves_ends_the_writer() {
    let outcome = World::new().host("($GABION run -q -- yes || echo $? >&2) | head -n1");
    assert_eq!((outcome.stdout.as_str(), outcome.stderr.as_str()), ("y\n", "141\n"));
}

#[test]
fn output_that_cannot_be_written_is_an_error() {
    World::new().host("$GABION run -q -- echo lost > /dev/full").exits(125).says("No space left");
}

#[test]
fn input_that_is_not_read_is_left_for_the_next_reader() {
    let world = World::new();
    world.write("~/list", "1\n2\n3\n");
    let readers = "{ $GABION run -q -- true; $GABION run -q -- sh -c 'read line; echo got $line'; cat; }";
    assert_eq!(world.host(&format!("{readers} < ~/list")).ok(), "got 1\n2\n3\n");
    assert_eq!(world.host(&format!("cat ~/list | {readers}")).ok(), "got 1\n2\n3\n");
}

#[test]
fn a_gigabyte_to_a_slow_reader_keeps_memory_flat() {
    const SIZE: usize = 1 << 30;
    let world = World::new();
    let mut running = world.start("-q", &format!("echo up; yes | head -c {SIZE}; cat"));
    std::thread::sleep(std::time::Duration::from_millis(500));
    let processes: Vec<u32> =
        std::iter::once(running.pid()).chain(descendants(running.pid()).into_iter().take(2)).collect();
    let (mut buffer, mut total, mut next_check) = (vec![0; 1 << 16], 0, 0);
    while total < SIZE {
        // The peak that the kernel keeps would count the program's code, of which the page cache decides how much is mapped.
        if total >= next_check {
            for pid in &processes {
                let used: u64 = status_of(*pid, "RssAnon").trim_end_matches(" kB").parse().unwrap();
                assert!(used < 8 * 1024, "{used} KiB after {total} bytes");
            }
            next_check += 4 << 20;
        }
        total += Some(running.lines.read(&mut buffer).unwrap()).filter(|length| *length > 0).unwrap();
    }
    assert_eq!(running.finish().ok(), "");
    let output = world.log("output");
    assert_eq!(output.last().unwrap()["truncated"], true);
    assert_eq!(output.iter().map(|record| record["text"].as_str().unwrap().len()).sum::<usize>(), 8 << 20);
}

#[test]
fn a_stalled_reader_holds_up_neither_signals_nor_the_timeout() {
    let world = World::new();
    for (flags, code) in [("-q", 143), ("-q --timeout 3s", 124)] {
        let mut running = world.start(flags, "echo up; exec yes");
        let processes = descendants(running.pid());
        if code == 143 {
            wait_until("the command is blocked", || status_of(processes[2], "State").starts_with('S'));
            signal(running.pid(), Signal::TERM);
        }
        wait_until_gone(&processes[2..]);
        running.finish().exits(code);
    }
}
