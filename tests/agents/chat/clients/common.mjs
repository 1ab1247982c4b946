// What both scripts share. They are run by ../test_stock_clients.py.
export const [url, session] = process.argv.slice(2);
const token = "a".repeat(32);
export const headers = { Cookie: `sessionid=${session}; csrftoken=${token}`, "X-CSRFToken": token };

/** Asks the test for something that only the server's side can do. */
export const ask = (what) => console.log(`please ${what}`);

export async function history(id) {
  return (await (await fetch(`${url}?id=${id}`, { headers })).json()).messages;
}

export async function until(condition) {
  while (!condition()) await new Promise((resolve) => setTimeout(resolve, 20));
}

/** A `fetch` whose connection can be lost, in the way that a browser reports it. */
export const line = {
  async fetch(...request) {
    const response = await fetch(...request);
    if (!response.body) return response;
    const start = (controller) => (line.drop = () => controller.error(new TypeError("network error")));
    return new Response(response.body.pipeThrough(new TransformStream({ start })), response);
  },
};
