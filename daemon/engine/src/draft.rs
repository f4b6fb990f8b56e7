//! Guessing a sequence's next tokens from its own earlier text.
//!
//! A step with few rows is bound by reading the weights, so checking a few guesses in it is nearly free. A guess is
//! kept only if it is the token that sampling picks anyway, so the answer is the same with or without.

use kvlodge_backend::Token;

/// Shorter repeats predict too badly to pay for their rows.
const LEAST_REPEAT: usize = 4;
const MOST_GUESSES: usize = 7;
const LOOK_BACK: usize = 32_768;

/// What followed the longest earlier copy of the sequence's end. A longer copy earns more guesses.
pub(crate) fn guess(tokens: &[Token], at_most: usize) -> &[Token] {
    let tokens = &tokens[tokens.len().saturating_sub(LOOK_BACK)..];
    if at_most == 0 {
        return &[];
    }
    let Some(last) = tokens.last() else { return &[] };
    let repeat = |end: usize| {
        let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev());
        pairs.take(LEAST_REPEAT + MOST_GUESSES).take_while(|(earlier, later)| earlier == later).count()
    };
    let ends = (1..tokens.len()).filter(|end| tokens[end - 1] == *last);
    let Some((repeat, end)) = ends.map(|end| (repeat(end), end)).max() else { return &[] };
    let guesses = (repeat + 1).saturating_sub(LEAST_REPEAT).min(MOST_GUESSES).min(at_most);
    &tokens[end..tokens.len().min(end + guesses)]
}

#[cfg(test)]
mod tests {
    use super::guess;

    #[test]
    fn guesses_follow_the_longest_repeat() {
        let tokens = [1, 2, 3, 4, 5, 6, 7, 8, 9, 3, 4, 5, 0, 1, 2, 3, 4, 5];
        assert_eq!(guess(&tokens, 7), [6, 7]);
        assert_eq!(guess(&tokens, 1), [6]);
        assert!(guess(&tokens[..12], 7).is_empty());
    }
}
