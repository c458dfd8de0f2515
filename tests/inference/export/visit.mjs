// Opens the browser example, edits its graph, and prints the rendered state: NODE_MODULES CHROMIUM URL
import { createRequire } from "node:module";
import { join } from "node:path";

const [packages, executablePath, url] = process.argv.slice(2);
const { chromium } = createRequire(join(packages, "any.js"))("playwright-core");
const browser = await chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
try {
  const page = await browser.newPage();
  const errors = [];
  page.on("pageerror", (error) => errors.push(error.message));

  async function readRenderedGraph(friendships) {
    await page.getByText(`${friendships} friendships`).waitFor();
    return {
      lines: await page.locator("line").count(),
      titles: await page.locator(".member title").allTextContents(),
      fills: await page.locator(".member circle").evaluateAll((all) => all.map((c) => c.style.fill)),
    };
  }
  await page.goto(url);
  const before = await readRenderedGraph(78);
  for (const id of [11, 33]) await page.locator(`[data-id="${id}"]`).click();
  console.log(JSON.stringify({ before, after: await readRenderedGraph(79), errors }));
} finally {
  await browser.close();
}
