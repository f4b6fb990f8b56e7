//! Rearranges the turns that a template would refuse, drop or move, and leaves those before them as they were.

use std::collections::HashMap;

use crate::{Message, Part, Role};

/// Which orders of turns a template writes faithfully.
pub struct TurnRules {
    /// The roles after which a system message stays where it is.
    pub system_after: Vec<Role>,
    /// One may also stand between a call and its result.
    pub system_after_call: bool,
    pub user_after_result: bool,
    pub several_calls: bool,
    pub empty_answer: bool,
    /// The system message is written into the last message, and only if that is a user's.
    pub system_needs_user_last: bool,
}

impl TurnRules {
    /// Images keep their order.
    pub fn arrange(&self, messages: &[Message]) -> Vec<Message> {
        let mut messages = self.join_misplaced(messages);
        if !self.several_calls {
            messages = with_one_call_a_turn(messages);
        }
        if !self.empty_answer {
            // The last may be one that the model is to continue.
            let empty = messages.iter_mut().rev().skip(1).filter(|message| is_empty_answer(message));
            for message in empty {
                message.content = vec![Part::Text(" ".into())];
            }
        }
        if self.system_needs_user_last {
            move_system_to_last_question(&mut messages);
        }
        messages
    }

    /// A message that cannot stand where it is joins the one before it, or after an answer the one after it.
    fn join_misplaced(&self, messages: &[Message]) -> Vec<Message> {
        let mut joined: Vec<Message> = Vec::new();
        // Whether the last of `joined` ends in a system message's text.
        let mut ends_in_system = false;
        for mut message in messages.iter().map(without_image_files) {
            let Some(last) = joined.last_mut() else {
                joined.push(message);
                continue;
            };
            let last_role = if last.role.is_system() { Role::System } else { last.role };
            let may_stay =
                self.system_after.contains(&last_role) && (self.system_after_call || last.tool_calls.is_empty());
            let is_misplaced_system = message.role.is_system() && (ends_in_system || !may_stay);
            match (last.role, message.role) {
                (Role::Assistant, _) if is_misplaced_system => joined.push(Message { role: Role::User, ..message }),
                _ if is_misplaced_system => append(&mut last.content, message.content),
                (Role::Tool, Role::User) if !self.user_after_result => append(&mut last.content, message.content),
                // Many templates insist that users and the assistant take turns, and that results follow their call.
                (Role::User, Role::User | Role::Tool) if ends_in_system => {
                    prepend(&mut message.content, std::mem::take(&mut last.content));
                    *last = message;
                }
                _ => joined.push(message),
            }
            ends_in_system = is_misplaced_system;
        }
        joined
    }
}

/// A template needs only an image's place, and the file may have megabytes.
pub fn without_image_files(message: &Message) -> Message {
    let content = message.content.iter().map(|part| match part {
        Part::Text(text) => Part::Text(text.clone()),
        Part::Image { low_detail, .. } => Part::Image { url: String::new(), low_detail: *low_detail },
    });
    Message {
        role: message.role,
        content: content.collect(),
        name: message.name.clone(),
        reasoning: message.reasoning.clone(),
        tool_calls: message.tool_calls.clone(),
        tool_call_id: message.tool_call_id.clone(),
    }
}

/// Each call gets a turn of its own, which its result follows.
fn with_one_call_a_turn(messages: Vec<Message>) -> Vec<Message> {
    let mut split = Vec::new();
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        if message.tool_calls.len() < 2 {
            split.push(message);
            continue;
        }
        let calls = std::mem::take(&mut message.tool_calls);
        let numbered = calls.iter().enumerate().filter(|(_, call)| !call.id.is_empty());
        let numbers: HashMap<String, usize> = numbered.map(|(number, call)| (call.id.clone(), number)).collect();
        let mut calls: Vec<_> = calls.into_iter().map(Some).collect();
        let mut turn_for = |call| {
            // Only the first turn has the text.
            let turn = std::mem::replace(&mut message, Message { role: Role::Assistant, ..Message::default() });
            Message { tool_calls: vec![call], ..turn }
        };
        for (position, result) in std::iter::from_fn(|| messages.next_if(|next| next.role == Role::Tool)).enumerate() {
            let by_id = result.tool_call_id.as_ref().and_then(|id| numbers.get(id)).copied();
            let call = calls.get_mut(by_id.unwrap_or(position)).and_then(Option::take);
            split.extend(call.map(&mut turn_for));
            split.push(result);
        }
        split.extend(calls.into_iter().flatten().map(turn_for));
    }
    split
}

/// That is where the template wrote it while the question was last, so the prompt still begins as it did then.
fn move_system_to_last_question(messages: &mut Vec<Message>) {
    let Some(question) = messages.iter().rposition(|message| message.role == Role::User) else { return };
    if messages[0].role.is_system() && question + 1 < messages.len() {
        let system = messages.remove(0);
        prepend(&mut messages[question - 1].content, system.content);
    }
}

/// As one that was cut short in its reasoning, or before a call's arguments, comes back.
fn is_empty_answer(message: &Message) -> bool {
    let is_empty = |part: &Part| matches!(part, Part::Text(text) if text.is_empty());
    message.role == Role::Assistant && message.tool_calls.is_empty() && message.content.iter().all(is_empty)
}

/// Leaves a blank line between the two.
fn append(content: &mut Vec<Part>, more: Vec<Part>) {
    let mut more = more.into_iter();
    match (content.last_mut(), more.next()) {
        (Some(Part::Text(text)), Some(Part::Text(next))) => text.extend(["\n\n", &next]),
        (_, next) => content.extend(next),
    }
    content.extend(more);
}

fn prepend(content: &mut Vec<Part>, before: Vec<Part>) {
    let after = std::mem::replace(content, before);
    append(content, after);
}
