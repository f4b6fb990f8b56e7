//! Text that no server has seen, of a given length in its own tokens.

use anyhow::{Result, ensure};

use crate::client::{Client, message};

const WORDS: [&str; 48] = [
    "the", "a", "every", "our", "that", "some", "order", "report", "team", "market", "letter", "garden", "river",
    "price", "station", "window", "customer", "morning", "bridge", "system", "opens", "keeps", "follows", "needs",
    "shows", "finds", "changes", "covers", "early", "small", "open", "quiet", "green", "full", "new", "long", "and",
    "with", "after", "under", "for", "near", "before", "without", "often", "never", "again", "today",
];

pub struct Prose {
    tokens_per_word: f64,
}

impl Prose {
    /// Learns the length of words from the server's own counts.
    pub async fn calibrate(client: &Client) -> Result<Self> {
        const SAMPLE: usize = 3 * WORDS.len();
        let count = async |words: usize| {
            let text = WORDS.iter().cycle().take(words).copied().collect::<Vec<_>>().join(" ");
            client.chat(&[message("user", text)], 1).await.map(|reply| reply.prompt_tokens)
        };
        let short = count(1).await?;
        let long = count(1 + SAMPLE).await?;
        ensure!(long > short, "the server's `usage.prompt_tokens` does not grow with the prompt");
        Ok(Self { tokens_per_word: (long - short) as f64 / SAMPLE as f64 })
    }

    /// Random from its first word, so that a cache can hold no more than a word or two of it.
    pub fn fresh(&self, tokens: u32) -> String {
        let words = (f64::from(tokens) / self.tokens_per_word).round() as usize;
        (0..words).map(|_| WORDS[rand::random_range(0..WORDS.len())]).collect::<Vec<_>>().join(" ")
    }
}
