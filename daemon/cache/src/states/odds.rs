//! How much each class of resume point saves the requests that come by it.

use rustc_hash::FxHashMap;

use super::Place;

/// A class departs from its first guess on the evidence of about this many requests.
const PRIOR_VISITS: f64 = 8.0;
/// Evidence fades by a factor of e over this many requests. So a class that is no longer kept gets another chance.
const MEMORY_REQUESTS: f64 = 2000.0;
const MOST_USES: u8 = 2;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Class {
    pub place: Place,
    /// How many requests have resumed there, up to [`MOST_USES`].
    uses: u8,
    /// Whether the latest request to come by went on to a later point, or turned off just before this one.
    was_passed: bool,
}

impl Class {
    pub fn new(place: Place) -> Self {
        Self { place, uses: 0, was_passed: false }
    }

    pub fn used(self) -> Self {
        Self { uses: MOST_USES.min(self.uses + 1), was_passed: false, ..self }
    }

    pub fn passed(self) -> Self {
        Self { was_passed: true, ..self }
    }

    /// The class once another request has named the same position as a place.
    pub fn renewed(self, place: Place) -> Self {
        let new = Self::new(place);
        if self.uses < MOST_USES && new.first_guess() > self.first_guess() { new } else { self }
    }

    /// Of [`Odds::share`].
    pub fn first_guess(self) -> f64 {
        const UNLIKELY: f64 = 0.005;
        match (self.place, self.uses, self.was_passed) {
            (_, MOST_USES, _) => 0.25,
            // The conversation has moved on.
            (Place::Pause | Place::AnswerEnd | Place::AnswerTurn, 1, _) => UNLIKELY,
            (_, 1, _) => 0.1,
            (Place::Branch | Place::OpeningTurn, _, true) => 0.05,
            (_, _, true) | (Place::LaterTurn, ..) => UNLIKELY,
            (Place::Pause, ..) => 1.0,
            (Place::AnswerEnd | Place::Branch, ..) => 0.5,
            (Place::AnswerTurn | Place::OpeningTurn, ..) => 0.25,
            (Place::PromptEnd, ..) => 0.1,
            (Place::Interval, ..) => 0.02,
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Evidence {
    visits: f64,
    saved: f64,
}

#[derive(Default)]
pub(super) struct Odds {
    by_class: FxHashMap<Class, Evidence>,
}

impl Odds {
    /// The part of the tokens before such a point that a request which comes by would compute again without it.
    pub fn share(&self, class: Class) -> f64 {
        let Evidence { visits, saved } = self.by_class.get(&class).copied().unwrap_or_default();
        (saved + PRIOR_VISITS * class.first_guess()) / (visits + PRIOR_VISITS)
    }

    pub fn count_visit(&mut self, class: Class, saved_share: f64) {
        let evidence = self.by_class.entry(class).or_default();
        evidence.visits += 1.0;
        evidence.saved += saved_share;
    }

    /// Comes once for each request.
    pub fn fade(&mut self) {
        let kept = 1.0 - 1.0 / MEMORY_REQUESTS;
        for evidence in self.by_class.values_mut() {
            evidence.visits *= kept;
            evidence.saved *= kept;
        }
    }
}
