//! The threads that commands run on. A thread that has finished waits for the next command, so that a call
//! does not pay for starting one.

use std::cell::RefCell;
use std::io;
use std::sync::{Arc, Mutex, mpsc};

use tokio::runtime::{Builder, Runtime};

use crate::lock;

/// The size of a command's stack, which is only reserved. Both interpreters recurse, within limits of their
/// own.
const STACK_SIZE: usize = 32 << 20;
const MAX_IDLE_THREADS: usize = 4;

/// A command's work. Its argument is a function that marks the thread as idle.
type Task = Box<dyn FnOnce(&dyn Fn()) + Send>;

thread_local! {
    static RUNTIME: RefCell<Option<Runtime>> = const { RefCell::new(None) };
}

/// Runs `work` to its end on this thread's own async runtime. It must not be called from async code.
pub fn block_on<T>(work: impl Future<Output = T>) -> io::Result<T> {
    let runtime = match RUNTIME.take() {
        Some(runtime) => runtime,
        None => Builder::new_current_thread().enable_all().build()?,
    };
    let value = runtime.block_on(work);
    RUNTIME.set(Some(runtime));
    Ok(value)
}

/// A pool of threads that grows on demand.
#[derive(Default)]
pub(crate) struct Workers {
    idle: Arc<Mutex<Vec<mpsc::Sender<Task>>>>,
}

impl Workers {
    /// Runs `task` on an idle thread, or on a new one. `task` is given a function to call once the thread may
    /// be handed its next task, which can be just before `task` returns.
    pub fn start(&self, task: impl FnOnce(&dyn Fn()) + Send + 'static) -> io::Result<()> {
        if let Some(worker) = lock(&self.idle).pop() {
            return worker.send(Box::new(task)).map_err(|_| io::ErrorKind::BrokenPipe.into());
        }
        let idle = self.idle.clone();
        let work = move || run_tasks(Box::new(task), &idle);
        std::thread::Builder::new().name("command".into()).stack_size(STACK_SIZE).spawn(work)?;
        Ok(())
    }
}

/// Runs `task`, and then each task that the pool hands to this thread. It returns when the pool has enough
/// idle threads without this one.
fn run_tasks(mut task: Task, idle: &Mutex<Vec<mpsc::Sender<Task>>>) {
    loop {
        let (sender, receiver) = mpsc::channel();
        task(&|| {
            let mut idle = lock(idle);
            if idle.len() < MAX_IDLE_THREADS {
                idle.push(sender.clone());
            }
        });
        // Dropping the runtime closes the connections that the task has left open.
        let busy_runtime = RUNTIME
            .with_borrow_mut(|runtime| runtime.take_if(|runtime| runtime.metrics().num_alive_tasks() > 0));
        drop(busy_runtime);
        drop(sender);
        let Ok(next_task) = receiver.recv() else { return };
        task = next_task;
    }
}
