"""Holds the conversation in its argument through LangChain's ChatOllama, and prints the answers."""

import json
import sys

from langchain_ollama import ChatOllama

plan = json.loads(sys.argv[1])
model = ChatOllama(model="smol", base_url=plan["url"], validate_model_on_init=True, **plan["options"])
history, answers = [("system", plan["system"])], []
for question in plan["questions"]:
    answer = model.invoke([*history, ("human", question)])
    assert answer.usage_metadata["output_tokens"] > 0
    history += [("human", question), answer]
    answers.append(answer.content)
print(json.dumps(answers))
