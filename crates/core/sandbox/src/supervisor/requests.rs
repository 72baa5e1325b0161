//! Reads what clients send, and answers their requests.
//!
//! A client sends its protocol's version and then one request. One that is attached to a job goes on to send its input.

use std::io;
use std::time::Duration;

use gabion_base::{Error, ErrorKind, Result};
use gabion_guest::protocol::{Census, Control, FIRST_JOB};

use super::clients::{Client, ClientId, Role, STARTER};
use super::network::to_strings;
use super::shutdown::Interruption;
use super::state::Supervisor;
use crate::config::{Config, carried_variables};
use crate::messages::{CarriedSecrets, Status, SupervisorReply, SupervisorRequest, Usage, VERSION};

const MAX_CLIENTS: usize = 512;
/// How long a copy has to take its unfinished file away, once the client that started the sandbox for it has gone.
const COPY_CLEANUP_TIMEOUT: Duration = Duration::from_secs(2);

impl Supervisor<'_> {
    /// Handles all that a client has sent, and its end if it has gone.
    pub fn serve_client(&mut self, id: ClientId) {
        let is_open = self.read_client(id).unwrap_or(false);
        if !is_open {
            self.handle_lost_client(id);
        }
    }

    fn handle_lost_client(&mut self, id: ClientId) {
        match self.clients.get(id).map(|client| &client.role) {
            // The client is kept, since it may only have shut its end and still want the summary.
            Some(Role::Attached(FIRST_JOB)) => {
                self.shutdown.interruption = Some(Interruption::Abandoned);
                return;
            }
            Some(&Role::Attached(job)) => self.detach(job),
            _ if self.run.is_only_for_copies() && id == STARTER => {
                self.shutdown.stop_by = Some(self.start_time.elapsed() + COPY_CLEANUP_TIMEOUT);
            }
            _ => {}
        }
        if let Some(Client { role: Role::Child(_), .. }) = self.clients.remove(id) {
            let _ = self.resources.watcher.set_lent(self.clients.lent_to_children());
        }
        self.resume_unless_held();
    }

    /// Returns false when the client has gone.
    fn read_client(&mut self, id: ClientId) -> io::Result<bool> {
        let Some(client) = self.clients.get_mut(id) else { return Ok(true) };
        client.channel.flush()?;
        let is_open = client.channel.fill()?;
        while let Some(Client { channel, role, .. }) = self.clients.get_mut(id) {
            match *role {
                Role::AwaitingVersion => {
                    let Some(version) = channel.take::<u32>()? else { break };
                    channel.post(&VERSION)?;
                    *role = if version == VERSION { Role::AwaitingRequest } else { Role::Dismissed };
                }
                Role::AwaitingRequest => {
                    let Some(ask) = channel.take()? else { break };
                    self.answer(id, ask);
                }
                Role::Attached(job) => {
                    let Some(control) = channel.take()? else { break };
                    self.forward_control(job, control);
                }
                // A child's acknowledgement of a new policy that arrives here has come too late.
                Role::Child(_) => {
                    let Some(()) = channel.take()? else { break };
                }
                // The client may not have heard yet that it is attached no more.
                _ => {
                    let Some(_ignored) = channel.take::<Control>()? else { break };
                }
            }
        }
        Ok(is_open)
    }

    /// Answers a request, or gives the client the role in which it waits for the answer.
    pub fn answer(&mut self, client: ClientId, ask: SupervisorRequest) {
        if let Err(error) = self.try_to_answer(client, ask) {
            self.clients.dismiss(client, &SupervisorReply::Failed(error));
        }
    }

    fn try_to_answer(&mut self, client: ClientId, ask: SupervisorRequest) -> Result<()> {
        if self.clients.count() > MAX_CLIENTS {
            let name = self.storage.name();
            return Err(Error::new(format!("{name} has over {MAX_CLIENTS} clients"))
                .with_kind(ErrorKind::TooMany)
                .fix("wait for some to end"));
        }
        match ask {
            // These are answered in any state.
            SupervisorRequest::Status => {
                self.clients.dismiss(client, &SupervisorReply::Status(Box::new(self.status())))
            }
            SupervisorRequest::Carried => {
                self.clients.dismiss(client, &SupervisorReply::Carried(carried(&self.run.config)))
            }
            SupervisorRequest::Commands => {
                self.clients.dismiss(client, &SupervisorReply::Commands(self.sessions.describe_all()))
            }
            SupervisorRequest::Stop { grace } => self.begin_stopping(client, grace),

            // The client's channel ends with this process, and it then finds the sandbox stopped or back up.
            _ if self.shutdown.is_stopping() => self.clients.set_role(client, Role::Stopping),

            // These are answered even while another client holds the sandbox.
            SupervisorRequest::ChangeRules(change) => {
                let news = self.change_rules(change)?;
                self.clients.dismiss(client, &news);
            }
            SupervisorRequest::Amend(service) => {
                let news = self.update_service(*service)?;
                self.clients.dismiss(client, &news);
            }
            SupervisorRequest::Adopt(adoption) => self.adopt_child(client, adoption)?,
            SupervisorRequest::SaveMemory => self.save_memory(client)?,
            SupervisorRequest::Steer(job, control) => self.send_control_for(client, job, control)?,
            SupervisorRequest::Sockets(port) => self.request_sockets(client, port),
            SupervisorRequest::Attach(job) => self.attach(client, job)?,

            _ if self.clients.any_holding() => self.clients.set_role(client, Role::Deferred(Box::new(ask))),

            SupervisorRequest::Run { task, may_be_stale } => self.sync_and_run(client, task, may_be_stale)?,
            SupervisorRequest::Sync => self.sync_for_user(client)?,
            SupervisorRequest::StopIfIdle if self.is_idle() => self.begin_stopping(client, Duration::ZERO),
            SupervisorRequest::StopIfIdle => self.clients.dismiss(client, &SupervisorReply::Done),
            SupervisorRequest::Pause => self.pause_for(client, Role::Pausing { will_hold: false }),
            SupervisorRequest::Hold => self.pause_for(client, Role::Pausing { will_hold: true }),
            SupervisorRequest::Resume => {
                if let Some(mut service) = self.storage.service().cloned() {
                    service.grant_grace();
                    self.update_service(service)?;
                }
                self.resume_for(client)?;
            }
            SupervisorRequest::Revive(service) => match self.update_service(*service)? {
                SupervisorReply::Done => self.resume_for(client)?,
                other => self.clients.dismiss(client, &other),
            },
        }
        Ok(())
    }

    fn status(&self) -> Status {
        let config = &self.run.config;
        let gateway = &self.network.gateway;
        let mut programs = self.sessions.describe_all();
        programs.retain(|command| !command.argv.is_empty());
        let (mut first_blocked, _) = self.describe_blocked(&self.activity.first_blocked);
        Status {
            started: self.start_time.wall_clock,
            paused: self.storage.record.paused,
            commands: programs,
            first_blocked: first_blocked.pop(),
            limits: self.start_report.limits.clone(),
            usage: self.usage(),
            allow: self.network.rules.allow.clone(),
            deny: self.network.rules.deny.clone(),
            publish: to_strings(&config.settings.publish),
            host_ports: config.settings.host_ports.clone(),
            mounts: to_strings(&config.settings.mounts),
            secrets: to_strings(&gateway.policy().secrets),
            agents: self.start_report.agents.clone(),
            asks: gateway.policy().asks,
            waiting: gateway.waiting().into_iter().map(|(host, port)| (host.to_string(), port)).collect(),
            secret_names: carried(config).secrets.into_iter().map(|(name, _)| name).collect(),
        }
    }

    /// Returns what the workload uses. Outside the process tier, the host's processes are not the workload's.
    fn usage(&self) -> Usage {
        let on_host = self.resources.watcher.usage();
        if self.guest.capabilities.own_kernel {
            let Census { memory, processes, tasks, .. } = self.guest.census;
            Usage { memory, processes, tasks, ..on_host }
        } else if !self.guest.capabilities.linux_programs {
            let running = self.sessions.running_count() as u64;
            Usage { processes: running, tasks: running, ..on_host }
        } else {
            on_host
        }
    }
}

/// Returns the variables and secrets that a restart or a fork needs, and that are never stored.
fn carried(config: &Config) -> CarriedSecrets {
    // A login is left out, since it is read from its store again.
    let secrets = config.secrets.iter().filter(|secret| secret.login.is_none());
    let secrets = secrets.map(|secret| (secret.name.clone(), secret.value.clone())).collect();
    CarriedSecrets { environment: carried_variables(&config.settings), secrets }
}
