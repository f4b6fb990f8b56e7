//! What the model is asked.

const DOCUMENT: &str = "\
Members of the Harbour Street Library may borrow up to twelve books at a time, and may keep each of them for three \
weeks. A loan can be renewed twice, at the desk or by telephone, unless another member has reserved the book. Maps, \
newspapers and anything printed before 1950 must stay in the reading room on the second floor.

A late book costs twenty cents a day, up to the price of a new copy. Children under fourteen pay no fines, but they \
cannot borrow again until the late book is back. If you lose or damage a book, tell us at once: we would rather have \
a good second-hand copy than your money.

The library opens at nine in the morning from Monday to Saturday, and closes at six, or at eight on Thursdays. When \
the doors are locked, you can return books through the slot beside the bicycle stands. The meeting room holds thirty \
people and is free for local clubs, which must book it a week ahead and leave it as they found it.";

/// Each workload's name and its questions.
pub fn workloads() -> [(&'static str, [String; 4]); 3] {
    let about_document = |question| format!("{DOCUMENT}\n\n{question}");
    let quoting = [
        "Repeat the text above word for word.",
        "Copy the first paragraph of the text exactly.",
        "Correct any spelling mistakes in the text, and write it out again.",
        "Quote the sentences of the text that are about late books.",
    ];
    let asking = [
        "Summarize these rules for a new member.",
        "My son is ten and his book is a week late. What happens now?",
        "Write a friendly email that invites a chess club to use the library.",
        "Which of these rules would you change, and why?",
    ];
    let chatting = [
        "Why is the sky blue during the day and red at sunset?",
        "I have rice, eggs and a few carrots. What can I cook tonight?",
        "Write a short story about a lighthouse keeper who finds a letter.",
        "How should I prepare for my first job interview?",
    ];
    [
        ("quotes a document", quoting.map(about_document)),
        ("discusses a document", asking.map(about_document)),
        ("chat", chatting.map(str::to_owned)),
    ]
}
