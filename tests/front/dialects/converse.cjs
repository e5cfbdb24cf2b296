// Usage: node converse.cjs PLAN_AS_JSON. Holds a conversation, and prints the answers as a JSON list.
const { OpenAI } = require("openai");

const { url, way, system, questions, maxTokens } = JSON.parse(process.argv[2]);
const client = new OpenAI({ baseURL: url, apiKey: "none", maxRetries: 0 });
const greedy = { model: "smol", temperature: 0 };

const ways = {
  async chat(messages) {
    return client.chat.completions.stream({ ...greedy, messages, max_tokens: maxTokens }).finalContent();
  },
  async responses(input) {
    const response = await client.responses.stream({ ...greedy, input, max_output_tokens: maxTokens }).finalResponse();
    return response.output.flatMap((item) => item.content.map((part) => part.text)).join("");
  },
};

(async () => {
  const history = [{ role: "system", content: system }];
  for (const content of questions) {
    history.push({ role: "user", content });
    history.push({ role: "assistant", content: await ways[way](history) });
  }
  console.log(JSON.stringify(history.filter(({ role }) => role === "assistant").map(({ content }) => content)));
})();
