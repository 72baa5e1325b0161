//! The audit changes nothing of what a program does when it gets signals, and leaves room for debuggers.

use crate::support::*;

/// Runs a Python program with the system's own interpreter. An image has none.
fn python(world: &World, program: &str) -> Option<Outcome> {
    world.write("program.py", program);
    (!is_in_image()).then(|| world.run("-q --rm --timeout 120", "/usr/bin/python3 program.py"))
}

#[test]
fn a_signal_never_makes_a_shell_run_the_wrong_program() {
    let world = World::new();
    for directory in ["first", "second"] {
        world.write_script(&format!("{directory}/tool"), &format!("echo {directory}"));
    }
    let script = "for i in $(seq 500); do
            PATH=first:second /bin/dash -c 'true & true & exec tool' || echo none
            PATH=first:second /bin/dash -c '(true & true & exec tool)' || echo none
        done | sort | uniq -c";
    assert_eq!(world.run("-q --rm", script).ok().trim(), "1000 first");
}

#[test]
fn signals_fail_no_rename_connect_or_allocation_in_any_thread() {
    let program = "
import os, signal, socket, subprocess, sys, threading
server = socket.create_server(('127.0.0.1', 0))
def work(name):
    file = os.open(name, os.O_CREAT | os.O_RDWR)
    for _ in range(1500):
        os.replace(name, name + '.new')
        os.replace(name + '.new', name)
        os.posix_fallocate(file, 0, 1)
        with socket.socket() as client:
            client.connect(server.getsockname())
            client.send(b'x')
            server.accept()[0].close()
    print('done')

signal.signal(signal.SIGTERM, lambda *_: None)
storm = f'import os, time\\nprint(flush=True)\\nwhile True: os.kill({os.getpid()}, 15); time.sleep(0.0005)'
sender = subprocess.Popen([sys.executable, '-c', storm], stdout=subprocess.PIPE)
sender.stdout.readline()
work('a')
sender.kill()
sys.stdout.flush()

if os.fork() == 0:
    os.execv(sys.executable, [sys.executable, '-c', 'print(open(\"/proc/self/status\").read().split(\"TracerPid:\")[1].split()[0])'])
os.wait()
os.wait()
signal.signal(signal.SIGALRM, lambda *_: None)
thread = threading.Thread(target=work, args=['b'])
thread.start()
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
thread.join()
signal.signal(signal.SIGALRM, signal.SIG_IGN)
";
    // An emulated processor could do nothing but handle 2,000 signals a second.
    let interval = if differs(Difference::RootOwnsKernel) { "0.01" } else { "0.0005" };
    let Some(outcome) = python(&World::new(), &program.replace("0.0005", interval)) else { return };
    assert_eq!(outcome.never_says("Error").ok(), "done\n0\ndone\n");
}

#[test]
fn a_handler_that_is_not_called_cuts_no_write_short_when_a_child_ends() {
    let program = "
import os, signal, subprocess, time
for number in [signal.SIGWINCH, signal.SIGALRM, signal.SIGHUP]:
    signal.signal(number, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 600)
os.kill(os.getpid(), signal.SIGHUP)
subprocess.Popen(['sleep', '0.1'])
reader = subprocess.Popen('sleep 0.4; wc -c', shell=True, stdin=subprocess.PIPE, bufsize=0)
reader.stdin.write(b'x' * 1000000)
reader.stdin.close()
reader.wait()
";
    let Some(outcome) = python(&World::new(), program) else { return };
    assert_eq!(outcome.ok(), "1000000\n");
}

#[test]
fn a_signal_still_ends_a_connect_that_waits() {
    let program = "
import signal, socket
def expire(*_):
    raise TimeoutError
signal.signal(signal.SIGALRM, expire)
server = socket.socket(socket.AF_UNIX)
server.bind('/tmp/full')
server.listen(0)
signal.setitimer(signal.ITIMER_REAL, 0.3)
clients = [socket.socket(socket.AF_UNIX) for _ in range(9)]
try:
    for client in clients:
        client.connect('/tmp/full')
except TimeoutError:
    print('expired')
except BlockingIOError:
    print('refused')
";
    let Some(outcome) = python(&World::new(), program) else { return };
    assert_eq!(outcome.ok(), if differs(Difference::FullBacklog) { "refused\n" } else { "expired\n" });
}

#[test]
fn a_process_with_a_handler_stops_and_goes_on_as_job_control_says() {
    let program = "
import os, signal, time
signal.signal(signal.SIGCHLD, lambda *_: None)
signal.signal(signal.SIGRTMIN + 1, lambda *_: os._exit(7))
child = os.fork()
while child == 0:
    time.sleep(0.01)
time.sleep(0.1)
os.kill(child, signal.SIGSTOP)
print(os.WIFSTOPPED(os.waitpid(child, os.WUNTRACED)[1]))
os.kill(child, signal.SIGRTMIN + 1)
time.sleep(0.2)
print(os.waitpid(child, os.WNOHANG))
os.kill(child, signal.SIGCONT)
print(os.WEXITSTATUS(os.waitpid(child, 0)[1]))
";
    let Some(outcome) = python(&World::new(), program) else { return };
    assert_eq!(outcome.ok(), "True\n(0, 0)\n7\n");
}

#[test]
fn debuggers_start_and_attach_to_a_process_with_a_handler() {
    let program = "
import ctypes, os, signal, time
ptrace, TRACEME, ATTACH, SEIZE = ctypes.CDLL(None).ptrace, 0, 16, 0x4206
signal.signal(signal.SIGCHLD, lambda *_: None)
for request in [TRACEME, ATTACH, SEIZE] * 20:
    child = os.fork()
    if child == 0:
        if request == TRACEME:
            assert ptrace(TRACEME, 0, 0, 0) == 0
            os.execv('/bin/true', ['true'])
        time.sleep(60)
    if request != TRACEME:
        assert ptrace(request, child, 0, 0) == 0
        os.kill(child, signal.SIGUSR1)
    assert os.WIFSTOPPED(os.waitpid(child, 0)[1])
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
";
    let world = World::new();
    let Some(outcome) = python(&world, program) else { return };
    outcome.ok();
    world.run("-q --rm", "strace -f -e trace=execve dash -c '/bin/true; :'").exits(0).says("\"/bin/true\"");
}

#[test]
fn a_pause_holds_a_shell_that_has_a_handler_and_shows_it_no_signal() {
    let world = World::new();
    world.create("box", "");
    let counter = "trap 'echo continued > seen' CONT; while :; do echo >> count; sleep 0.01; done";
    world.exec("box", &format!("dash -c \"{counter}\" > /dev/null 2>&1 & sleep 0.2")).ok();
    world.gabion("pause box").ok();
    let count = || world.gabion("diff box --patch").ok().lines().count();
    let paused_at = count();
    std::thread::sleep(std::time::Duration::from_millis(200));
    assert_eq!(count(), paused_at);
    world.gabion("resume box").ok();
    wait_until("the shell goes on", || count() > paused_at);
    world.exec("box", "test ! -e seen").ok();
}
