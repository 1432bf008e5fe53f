//! When a persistent volume expires: first a warning, then closing, and after a grace period, destruction.
//!
//! Neither a new policy nor a wrong clock may destroy anything at once. So a lifetime counts from when it is first
//! known, a warning is given its full time however late it comes, and grace is counted in the short steps in which
//! Warren has watched it pass.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::{Expiry, ExpiryStage, Moment};

const LONGEST_STEP: Duration = Duration::from_secs(600);
const LONGEST_WARNING: Duration = Duration::from_secs(7 * 86_400);

/// `None` is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    pub usual: Option<Duration>,
    pub grace: Option<Duration>,
}

/// Stored as JSON. A field added later needs a default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lifetime {
    /// What its owner last asked for. Without it, the site's usual lifetime applies.
    asked: Option<Duration>,
    pub expiry: Option<Expiry>,
    /// While it is closed: how much grace has been seen to pass, and when that was last counted.
    graced: Duration,
    counted: Moment,
}

/// What a site's command is told.
#[derive(Clone, Copy, Debug, PartialEq, Eq, derive_more::Display)]
pub enum ExpiryEvent {
    #[display("warning")]
    Warning,
    #[display("expired")]
    Expired,
    #[display("destroyed")]
    Destroyed,
}

impl Lifetime {
    /// One that begins now.
    pub fn new(asked: Option<Duration>, terms: Terms, now: Moment) -> Self {
        let expiry =
            asked.or(terms.usual).map(|length| Expiry { at: now + length, stage: ExpiryStage::Distant });
        Self { asked, expiry, ..Self::default() }
    }

    /// One that begins at the first [`Self::advance`].
    pub fn not_begun(asked: Option<Duration>) -> Self {
        Self { asked, ..Self::default() }
    }

    pub fn grant_grace_again(&mut self, now: Moment) {
        (self.graced, self.counted) = (Duration::ZERO, now);
    }

    /// The same again, from now.
    pub fn renewed(self, terms: Terms, now: Moment) -> Self {
        Self::new(self.asked, terms, now)
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.expiry, Some(Expiry { stage: ExpiryStage::Closed(_), .. }))
    }

    /// Whether its volume is to be destroyed, once no job has it.
    pub fn is_over(&self, terms: Terms) -> bool {
        self.is_closed() && terms.grace.is_some_and(|grace| self.graced >= grace)
    }

    pub fn advance(&mut self, terms: Terms, now: Moment) -> Option<ExpiryEvent> {
        let (Some(Expiry { at, stage }), Some(warning)) = (self.expiry, self.warning(terms)) else {
            // It begins now, or the site has begun or ceased to give volumes a lifetime.
            *self = self.renewed(terms, now);
            return None;
        };
        let (expiry, event) = match stage {
            ExpiryStage::Distant if now + warning >= at => {
                // A warning that is less than a step late moves nothing.
                let is_late = at.since(now) + self.step(terms).min(warning / 2) < warning;
                (
                    Expiry { at: if is_late { now + warning } else { at }, stage: ExpiryStage::Warned },
                    Some(ExpiryEvent::Warning),
                )
            }
            ExpiryStage::Warned if now >= at => {
                (self.graced, self.counted) = (Duration::ZERO, now);
                (Expiry { at, stage: ExpiryStage::Closed(now) }, Some(ExpiryEvent::Expired))
            }
            // The clock was wrong.
            ExpiryStage::Closed(_) if now < at => (Expiry { at, stage: ExpiryStage::Warned }, None),
            ExpiryStage::Closed(_)
                if !self.is_over(terms) && (now >= self.counted + self.step(terms) || now < self.counted) =>
            {
                self.graced += now.since(self.counted).min(2 * self.step(terms));
                self.counted = now;
                return None;
            }
            _ => return None,
        };
        self.expiry = Some(expiry);
        event
    }

    /// When [`Self::advance`] next has something to do.
    pub fn next_change(&self, terms: Terms) -> Option<Moment> {
        let Expiry { at, stage } = self.expiry?;
        match stage {
            ExpiryStage::Distant => {
                Some(Moment(at.0.saturating_sub(self.warning(terms)?.as_millis() as u64)))
            }
            ExpiryStage::Warned => Some(at),
            ExpiryStage::Closed(_) => {
                terms.grace.filter(|_| !self.is_over(terms)).map(|_| self.counted + self.step(terms))
            }
        }
    }

    fn warning(&self, terms: Terms) -> Option<Duration> {
        Some((self.asked.or(terms.usual)? / 2).min(LONGEST_WARNING))
    }

    fn step(&self, terms: Terms) -> Duration {
        terms.grace.map_or(LONGEST_STEP, |grace| (grace / 16).clamp(Duration::from_millis(100), LONGEST_STEP))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: Duration = Duration::from_secs(86_400);
    const TERMS: Terms = Terms { usual: Some(DAY.saturating_mul(30)), grace: Some(DAY.saturating_mul(7)) };

    fn day(number: u32) -> Moment {
        Moment(0) + DAY * number
    }

    /// Wakes whenever it is asked to, from `now` on. Gives each event's day, and the day on which it is over.
    fn follow(lifetime: &mut Lifetime, mut now: Moment) -> Vec<u64> {
        let mut days = Vec::new();
        loop {
            days.extend(lifetime.advance(TERMS, now).map(|_| now.0 / day(1).0));
            let Some(next) = lifetime.next_change(TERMS) else { break };
            now = now.max(next);
        }
        assert!(lifetime.is_over(TERMS));
        [days, vec![now.0 / day(1).0]].concat()
    }

    #[test]
    fn a_volume_is_warned_of_then_closed_and_destroyed_only_after_its_grace() {
        assert_eq!(follow(&mut Lifetime::new(None, TERMS, day(0)), day(0)), [23, 30, 37]);
        assert_eq!(follow(&mut Lifetime::new(Some(2 * DAY), TERMS, day(0)), day(0)), [1, 2, 9]);
    }

    #[test]
    fn a_new_policy_counts_from_now_and_one_that_is_withdrawn_spares_only_the_volumes_that_asked_for_nothing()
    {
        assert_eq!(follow(&mut Lifetime::new(None, Terms::default(), day(0)), day(900)), [923, 930, 937]);
        for (asked, still_expires) in [(None, false), (Some(DAY), true)] {
            let mut lifetime = Lifetime::new(asked, TERMS, day(0));
            lifetime.advance(Terms::default(), day(0));
            assert_eq!(lifetime.expiry.is_some(), still_expires);
        }
    }

    #[test]
    fn a_clock_that_leaps_destroys_nothing_at_once_and_is_forgiven_when_it_is_put_right() {
        assert_eq!(follow(&mut Lifetime::new(None, TERMS, day(0)), day(5000)), [5000, 5007, 5014]);
        let mut lifetime = Lifetime::new(None, TERMS, day(0));
        for number in [23, 5000, 6000, 7000] {
            lifetime.advance(TERMS, day(number));
        }
        assert!(lifetime.is_closed() && !lifetime.is_over(TERMS));
        lifetime.advance(TERMS, day(24));
        assert_eq!(lifetime.expiry, Some(Expiry { at: day(30), stage: ExpiryStage::Warned }));
    }
}
