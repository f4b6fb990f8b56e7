//! What the kvlodge engine asks of whatever computes a step.
