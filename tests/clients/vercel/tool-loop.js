// Runs a tool loop and one more turn with the AI SDK, and prints what happened.
// Its arguments are `stream` or `whole`, and a city.
import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [mode, city] = process.argv.slice(2);
const run = mode === "stream" ? streamText : generateText;
const cities = [];
const weather = tool({
  description: "Gives the current weather in a city.",
  inputSchema: z.object({ city: z.string() }),
  execute: ({ city }) => {
    cities.push(city);
    return { temperature_celsius: 23, sky: "cloudy" };
  },
});

const settings = { model: openai("smol"), tools: { get_weather: weather }, stopWhen: stepCountIs(3) };
const question = { role: "user", content: `What is the weather in ${city} right now?` };
const loop = await run({ ...settings, messages: [question] });
const steps = await loop.steps;

// The SDK sends the answer back as a reference to the stored one.
const thanks = { role: "user", content: "Thanks." };
const messages = [question, ...(await loop.responseMessages), thanks];
const next = await run({ ...settings, messages, maxOutputTokens: 1 });

const usages = [...steps, ...(await next.steps)].map(({ usage }) => [usage.inputTokens, usage.inputTokenDetails.cacheReadTokens]);
console.log(JSON.stringify({ cities, answer: await loop.text, usages }));
