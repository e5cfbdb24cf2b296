// Usage: node tool_loop.cjs URL generate|stream. Runs a tool loop with the Vercel AI SDK's default settings.
const { generateText, streamText, stepCountIs, tool } = require("ai");
const { createOpenAI } = require("@ai-sdk/openai");
const { z } = require("zod");

const [baseURL, way] = process.argv.slice(2);
const options = {
  model: createOpenAI({ baseURL, apiKey: "none" })("m"),
  prompt: "What is the weather in Oslo?",
  tools: { weather: tool({ inputSchema: z.object({ city: z.string() }), execute: ({ city }) => `Snow in ${city}` }) },
  stopWhen: stepCountIs(3),
};

(async () => {
  const result = way === "stream" ? streamText(options) : await generateText(options);
  console.log(await result.text);
})();
