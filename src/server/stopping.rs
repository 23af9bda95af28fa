//! The steps by which a server stops, and the signals that ask for them.

use std::io;

use tokio::sync::watch;

#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub enum Phase {
    #[default]
    Serving,
    /// No more requests are taken, and those that are open go on.
    Stopping,
    /// The time of grace is over, and open requests end with an error.
    CuttingOff,
    /// Nor is the model's pass waited for, or the prompt cache's writes.
    AtOnce,
}

/// A server's phase, which any thread can advance and any task can wait for.
#[derive(Clone, Default)]
pub struct Switch(watch::Sender<Phase>);

impl Switch {
    pub fn advance(&self, to: Phase) {
        self.0.send_modify(|phase| *phase = if to > *phase { to } else { *phase });
    }

    pub fn has_reached(&self, phase: Phase) -> bool {
        *self.0.borrow() >= phase
    }

    pub async fn reaches(&self, phase: Phase) {
        // It fails only when there is no sender, and this is one.
        let _ = self.0.subscribe().wait_for(|now| *now >= phase).await;
    }

    /// Begins to stop on the first signal, and stops at once on the second. Needs a runtime.
    pub fn follow_signals(&self) -> io::Result<()> {
        #[cfg(unix)]
        let [mut interrupt, mut terminate] = {
            use tokio::signal::unix::{SignalKind, signal};
            [signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]
        };
        #[cfg(windows)]
        let (mut interrupt, mut terminate) = (tokio::signal::windows::ctrl_c()?, tokio::signal::windows::ctrl_break()?);
        let switch = self.clone();
        tokio::spawn(async move {
            for phase in [Phase::Stopping, Phase::AtOnce] {
                tokio::select! {
                    _ = interrupt.recv() => {}
                    _ = terminate.recv() => {}
                }
                switch.advance(phase);
            }
        });
        Ok(())
    }
}
