//! What can go wrong in a history, and when.

use std::time::Duration;

use rand::RngExt;
use rand::seq::{IndexedRandom, IteratorRandom};

use super::{History, Later, ORCHESTRATOR, STORM};
use crate::group::protocol::machine::Limits;
use crate::group::protocol::simulation::network::{Cut, Host, Life, Party};
use crate::group::protocol::simulation::program::{Phase, Program};
use crate::group::protocol::wire::JoinKind;

impl History {
    /// Most faults come in the midst of the protocol, and few before the job has first started.
    pub(super) fn may_strike(&mut self, is_eventful: bool) -> bool {
        let is_young = self.now < Duration::from_millis(150);
        let chance = if is_young {
            0.001
        } else if is_eventful {
            0.01
        } else {
            0.02
        };
        self.faults_left > 0 && self.now < STORM && self.rng.random_bool(chance)
    }

    pub(super) fn strike(&mut self) {
        let Some(victim) = self.programs.keys().copied().choose(&mut self.rng) else { return };
        let kinds = [
            "killed",
            "finished",
            "all finished",
            "server",
            "stopped",
            "isolated",
            "pair cut",
            "partition",
            "orchestrator",
        ];
        let kind =
            *kinds[..if self.is_gentle { 4 } else { kinds.len() }].choose(&mut self.rng).unwrap();
        let (host, other_host) =
            (self.network.parties[victim].0, self.rng.random_range(0..=self.hosts));
        self.tell(|| format!("FAULT: {victim} {kind}"));
        self.faults_left -= 1;
        self.count(kind);
        match kind {
            "killed" => self.end(victim),
            "finished" => self.finish(victim),
            "all finished" => {
                let group = |it: &Program| it.strands.first().map(|strand| strand.roster.id);
                let is_alike =
                    |it: &Party| group(&self.programs[it]) == group(&self.programs[&victim]);
                let members: Vec<_> = self.programs.keys().copied().filter(is_alike).collect();
                members.into_iter().for_each(|member| self.finish(member));
            }
            "server" => self.start(None, JoinKind::Server),
            "stopped" => self.stop(victim),
            "isolated" => self.cut(|it| it == host, |it| it != host),
            "pair cut" => self.cut(|it| it == host, |it| it == other_host),
            "partition" => {
                let sides: u64 = self.rng.random();
                self.cut(|it| sides >> it & 1 == 0, |it| sides >> it & 1 == 1);
            }
            _ if self.rng.random() => self.end(ORCHESTRATOR),
            _ => self.stop(ORCHESTRATOR),
        }
    }

    fn finish(&mut self, party: Party) {
        let program = self.programs.get_mut(&party).expect("it is alive");
        let at_work = program.strands.iter().filter(|strand| strand.phase == Phase::Working);
        at_work.for_each(|strand| self.lineage.note_result(strand.roster.id));
        program.leave();
    }

    /// `party` and whatever shares its process.
    fn process_of(&self, party: Party) -> Vec<Party> {
        match self.orchestrators_host {
            Some(host) if party == host || party == ORCHESTRATOR => vec![ORCHESTRATOR, host],
            _ => vec![party],
        }
    }

    pub(super) fn end(&mut self, party: Party) {
        for party in self.process_of(party) {
            if self.network.parties[party].1 == Life::Over {
                continue;
            }
            self.tell(|| format!("{party} ends"));
            let (now, rng) = (self.now, &mut self.rng);
            self.network.end(party, || now + Duration::from_micros(rng.random_range(10..3000)));
            let launcher_rank = self.programs.remove(&party).and_then(|it| it.launcher_rank);
            if launcher_rank.is_some() && self.now < STORM && self.rng.random_bool(0.6) {
                let at = self.now + self.seconds(&[0, 1, 10]) + Duration::from_millis(5);
                self.later.push((at, Later::Start(launcher_rank, JoinKind::Elastic)));
            }
        }
    }

    fn stop(&mut self, party: Party) {
        if self.network.parties[party].1 == Life::Running {
            self.set_stopped(party, true);
            let until = self.now + self.seconds(&[1, 10, 40]);
            self.later.push((until, Later::Continue(party)));
        }
    }

    pub(super) fn set_stopped(&mut self, party: Party, is_stopped: bool) {
        self.tell(|| format!("{party} is stopped: {is_stopped}"));
        for party in self.process_of(party) {
            let (life, schedule) = (&mut self.network.parties[party].1, &mut self.schedules[party]);
            match (*life, is_stopped) {
                (Life::Running, true) => {
                    (*life, schedule.stopped_since) = (Life::Stopped, self.now)
                }
                (Life::Stopped, false) => {
                    *life = Life::Running;
                    let stop = self.now - schedule.stopped_since;
                    schedule.stopped_for += stop;
                    schedule.has_resumed |= stop >= Limits::SHORTEST_ANSWER;
                }
                _ => {}
            }
        }
    }

    /// Cuts the hosts of one side off from those of the other, for a while or for good.
    fn cut(&mut self, is_here: impl Fn(Host) -> bool, is_there: impl Fn(Host) -> bool) {
        let cut = *[Cut::Drops, Cut::Refuses].choose(&mut self.rng).unwrap();
        let heals = self.rng.random_bool(0.7).then(|| self.now + self.seconds(&[1, 15, 40]));
        for a in (0..=self.hosts).filter(|&it| is_here(it)) {
            for b in (0..=self.hosts).filter(|&it| is_there(it)) {
                self.tell(|| format!("hosts {a} and {b}: {cut:?} until {heals:?}"));
                self.network.cut(a, b, cut, self.now);
                self.later.extend(heals.map(|at| (at, Later::Heal(a, b))));
            }
        }
    }
}
