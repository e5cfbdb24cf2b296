const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const MONEY = new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });
const SMALL_MONEY = new Intl.NumberFormat("en", { maximumSignificantDigits: 2 });
const CLOCK = new Intl.DateTimeFormat(undefined, { hour: "2-digit", minute: "2-digit", hourCycle: "h23" });
const DAY = new Intl.DateTimeFormat(undefined, { day: "numeric", month: "short" });

const tenths = (number) => String(Number(number.toFixed(1)));

export const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
export const tokensOf = (row) => row.prompt_tokens + row.generated_tokens;
// What counts against a quota, where a cached token is a tenth.
export const countedOf = (row) => tokensOf(row) - row.cached_tokens + Math.ceil(row.cached_tokens / 10);
export const money = (amount) => (amount && amount < 0.1 ? SMALL_MONEY : MONEY).format(amount);
export const whole = (number) => WHOLE.format(number);
export const short = (number) => SHORT.format(number);
export const rate = (number) => (number < 10 ? tenths(number) : whole(number));
export const clock = (unixSeconds) => CLOCK.format(unixSeconds * 1000);
export const plural = (number, noun, nouns = `${noun}s`) => `${whole(number)} ${number === 1 ? noun : nouns}`;

export function duration(seconds) {
  if (seconds > 0 && seconds < 0.9995) return `${rate(seconds * 1000)} ms`;
  if (seconds < 100) return `${rate(seconds)} s`;
  return seconds < 6000 ? `${rate(seconds / 60)} min` : `${rate(seconds / 3600)} h`;
}

// For times that are estimates, or that tick: no fractions of a second.
export const roughly = (seconds) => duration(Math.ceil(seconds));

export function wait(seconds) {
  if (seconds == null) return "–";
  return seconds ? roughly(seconds) : "None";
}

// In the reader's own time zone, with the day unless that is today.
export function moment(unixSeconds, withSeconds = false) {
  const date = new Date(unixSeconds * 1000);
  const time = withSeconds ? date.toLocaleTimeString(undefined, { hourCycle: "h23" }) : clock(unixSeconds);
  return date.toDateString() === new Date().toDateString() ? time : `${DAY.format(date)}, ${time}`;
}
