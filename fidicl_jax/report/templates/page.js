"use strict";
// Users' text reaches the page only as text nodes, never as markup.
const make = (tag, className, ...children) => {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
};
const mean = (values) => values.reduce((sum, value) => sum + value) / values.length;
// Rounds a tie to the even digit, as the tables do.
const figure = new Intl.NumberFormat("en", {
  minimumFractionDigits: 1, maximumFractionDigits: 1, roundingMode: "halfEven",
}).format;

for (const button of document.querySelectorAll("button.take")) {
  button.onclick = () => {
    const text = new XMLSerializer().serializeToString(button.parentNode.querySelector("svg"));
    const href = `data:image/svg+xml;charset=utf-8,${encodeURIComponent(text)}`;
    const download = `${button.parentNode.querySelector("figcaption").textContent}.svg`;
    Object.assign(make("a"), { href, download }).click();
  };
}

// A template has `samples` of queries: [row, text, choices, target]. By method, it names a sample
// and has `seeds`: [seed, score, queries scored, outputs]. An output is [wrong, answer, scores].
const data = JSON.parse(document.getElementById("data")?.textContent ?? "null");
const scoreOf = (method) => mean(method.seeds.map(([, score]) => score));
const seedName = (seed) => (seed === null ? "no shots" : `seed ${seed}`);
const answerOf = (choices, [, answer]) => choices[answer] ?? answer;

function table(head, rows, className = "") {
  const line = ([name, ...cells], tag) => {
    const first = Object.assign(make("th", "", name), { scope: "row" });
    return make("tr", "", first, ...cells.map((cell) => make(tag, className, cell)));
  };
  return make("table", "", line(head, "th"), ...rows.map((row) => line(row, "td")));
}

// Shows one query, with what each of `sides` made of it. A side is [name, output].
function example([row, text, choices, target], sides) {
  const cell = ([, answer, scores], index) =>
    (scores[index]?.toFixed(2) ?? "–") + (answer === index ? " chosen" : "");
  const scores = choices.map((choice, index) =>
    [choice, ...sides.map(([, output]) => cell(output, index))])
    .filter((_, index) => sides.some(([, output]) => index in output[2]));
  const answers = choices.length
    ? table(["Choice", ...sides.map(([name]) => name)], scores)
    : table(["Method", "Answer"], sides.map(([name, output]) => [name, output[1]]), "words");
  return make("div", "example", make("small", "", `row ${row}`), make("p", "", text),
    make("p", "", make("b", "", "Right answer: "), target), make("div", "scroll", answers));
}

function folded(summary, fill) {
  const details = make("details", "", make("summary", "", summary));
  details.addEventListener("toggle", () => details.append(...fill()), { once: true });
  return details;
}

// The seed of `rival` that meets `seed`. Zero-shot has no seeds, and meets any.
const meeting = (rival, seed) =>
  rival?.seeds.find(([other]) => other === seed || other === null || seed === null);

function examples(template, ours, versus, [seed, , , outputs]) {
  const method = template.methods[ours], rival = template.methods[versus];
  const queries = template.samples[method.sample], theirs = meeting(rival, seed);
  const note = (text) => make("p", "quiet", text);
  if (!queries.length) return [note("The page has no examples of this template.")];
  if (!outputs.length || (rival?.sample === method.sample && theirs?.[3].length === 0)) {
    return [note("A mean over runs has no examples. Choose one of its runs above.")];
  }
  if (versus && (!theirs || rival.sample !== method.sample)) {
    return [note(`${data.methods[versus]} has no result with this seed on these queries.`)];
  }
  const found = queries.flatMap((query, index) => {
    const sides = [[data.methods[ours], outputs[index]]];
    if (versus) sides.push([`${data.methods[versus]} (${seedName(theirs[0])})`, theirs[3][index]]);
    if (sides.some(([, output]) => !output)) return [];
    const isShown = versus ? sides[0][1][1] !== sides[1][1][1] : sides[0][1][0];
    return isShown ? [example(query, sides)] : [];
  });
  const what = versus ? "The two disagree on" : "It is wrong on";
  return [note(`${what} ${found.length} of the ${queries.length} queries that the page holds, ` +
    "which were chosen because some method is wrong on them."), ...found];
}

function explain(form) {
  const task = data.tasks[form.task.value], ours = form.ours.value, versus = form.versus.value;
  const against = (score) => (score === undefined ? "" : ` against ${figure(score)}`);
  const found = task.templates.filter((template) => template.methods[ours]).map((template) => {
    const method = template.methods[ours], rival = template.methods[versus];
    const summary = `${template.name}: ${figure(scoreOf(method))}${against(rival && scoreOf(rival))}`;
    return folded(summary, () => method.seeds.map((result) => {
      const [seed, score, count] = result;
      const scores = figure(score) + against(rival && seed === null ? scoreOf(rival) : meeting(rival, seed)?.[1]);
      return folded(`${seedName(seed)}: ${scores}, on ${count} queries`,
        () => examples(template, ours, versus, result));
    }));
  });
  const words = found.length ? `Each template's ${task.metric}, in percent.` : "It has no results on this task.";
  document.getElementById("behind").replaceChildren(make("p", "", words), ...found);
}

if (data) {
  const form = document.querySelector("form.choose");
  form.task.append(...data.tasks.map((task, index) => new Option(task.name, index)));
  form.ours.append(...data.methods.map((name, index) => new Option(name, index)));
  form.versus.append(new Option("where it is wrong", ""),
    ...data.methods.map((name, index) => new Option(`where it disagrees with ${name}`, index)));
  form.onchange = () => explain(form);
  for (const link of document.querySelectorAll("a[data-place]")) {
    link.onclick = () => {
      [form.task.value, form.ours.value] = link.dataset.place.split(" ");
      form.versus.value = link.dataset.versus?.split(" ")[1] ?? "";
      explain(form);
    };
  }
  explain(form);
}

// On paper nothing can be chosen or opened, so every template and seed is listed. All the examples
// would fill hundreds of sheets, so a few are, besides those that the reader has opened.
const PRINTED_EXAMPLES = 2;
function* appendix() {
  for (const task of data.tasks) {
    for (const template of task.templates) {
      const methods = Object.entries(template.methods).map(([index, one]) => [data.methods[index], one]);
      yield make("h3", "", `${task.name}: ${template.name}`);
      yield table(["Method", task.metric, "By seed"], methods.map(([name, one]) => [name,
        figure(scoreOf(one)),
        one.seeds.map(([seed, score]) => `${seedName(seed)}: ${figure(score)}`).join("; ")]));
      for (const [sample, queries] of template.samples.entries()) {
        for (const [index, [row, text, choices, target]] of queries.slice(0, PRINTED_EXAMPLES).entries()) {
          const answers = methods.filter(([, one]) => one.sample === sample).map(([name, one]) => {
            const outputs = one.seeds.map((result) => result[3][index]);
            return `${name}: ${outputs.map((it) => (it ? answerOf(choices, it) : "–")).join(", ")}`;
          });
          yield make("div", "example", make("p", "", `Row ${row}: ${text}`),
            make("p", "", make("b", "", "Right answer: "), target),
            make("p", "quiet", `Answers by seed. ${answers.join("; ")}`));
        }
      }
    }
  }
}

// A sheet of paper does not scroll, so a wide table is printed in parts, each with the row's name.
const PRINTED_COLUMNS = 6;
function prepareToPrint() {
  if (document.querySelector(".print")) return;
  for (const wide of document.querySelectorAll(".scroll > table")) {
    const count = wide.rows[0].cells.length;
    if (count <= 1 + PRINTED_COLUMNS) continue;
    const parts = make("div", "print");
    for (let start = 1; start < count; start += PRINTED_COLUMNS) {
      const part = parts.appendChild(wide.cloneNode(true));
      for (const row of part.rows) {
        const cells = [...row.cells];
        row.replaceChildren(cells[0], ...cells.slice(start, start + PRINTED_COLUMNS));
      }
    }
    wide.parentNode.classList.add("screen");
    wide.parentNode.after(parts);
  }
  const last = document.body.appendChild(make("section", "print"));
  if (data) last.append(make("h2", "", "Every template and seed"), ...appendix());
}
addEventListener("beforeprint", () => {
  prepareToPrint();
  const closed = document.querySelectorAll("details:not([open], #behind *)");
  for (const details of closed) details.open = true;
  const fold = () => closed.forEach((details) => { details.open = false; });
  addEventListener("afterprint", fold, { once: true });
});
matchMedia("print").addEventListener("change", prepareToPrint);
