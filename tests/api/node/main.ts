// Drives a run through a client whose types openapi-typescript generated from the OpenAPI file.
import createClient from "openapi-fetch";
import type { paths } from "./driftway.js";

declare const process: { env: Record<string, string> };

const api = createClient<paths>({
  baseUrl: process.env.API_URL,
  headers: { Authorization: `Bearer ${process.env.API_TOKEN}` },
});
const id = "node/cart 1";
const rope = { args: [{ name: "rope", count: 2 }] };
const start = { body: { type: "Cart", args: ["ada"], id, attributes: { from: "node" } } };

const started = await api.POST("/api/v1/runs", start);
const taken = await api.POST("/api/v1/runs", start);
for (const _attempt of [1, 2]) {
  await api.POST("/api/v1/runs/{id}/signals/{name}", {
    params: { path: { id, name: "add" }, header: { "Idempotency-Key": "first-item" } },
    body: rope,
  });
}
const updated = await api.POST("/api/v1/runs/{id}/updates/{name}", {
  params: { path: { id, name: "put" } },
  body: rope,
});
await api.POST("/api/v1/runs/{id}/signals/{name}", { params: { path: { id, name: "pay" } } });
const outcome = await api.GET("/api/v1/runs/{id}/result", {
  params: { path: { id }, query: { timeout: 30 } },
});
const listed = await api.GET("/api/v1/runs", {
  params: { query: { status: "completed", attribute: ["from=node"] } },
});
// @ts-expect-error The generated types know that a start needs a type.
const invalid = await api.POST("/api/v1/runs", { body: { args: [] } });

console.log(
  JSON.stringify({
    started: started.data?.id,
    errors: [taken.error?.type, invalid.error?.type],
    updated: updated.data?.status === "completed" && updated.data.result,
    result: outcome.data?.status === "completed" && outcome.data.result,
    listed: listed.data?.runs.map((run) => run.id),
  }),
);
